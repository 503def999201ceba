"""Splitting an image, or a region of it, into overlapping tiles, and merging their candidates.

A grid of size n has n x n tiles. Every tile has the region's aspect ratio, so all tiles share one
input shape and can share a batch. The grid of size 1 is the whole region.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from model.config import ModelConfig
from model.errors import RegionError
from model.processing.decoding import PROCESS_MEMORY_BUDGET, decode_image
from model.processing.memory_budget import MemoryBudget
from model.processing.postprocessing import postprocess_predictions
from model.processing.preprocessing import ImageGeometry, compute_geometry, preprocess_image
from model.processing.resizing import resize_image
from model.types import Candidates, Detections, ImageArray, PostprocessParams, Region, Size

# These three are fractions of a tile's width or height.
OVERLAP = 0.2  # an object up to this size lies wholly inside a tile of the grid
EDGE_MARGIN = 0.01  # a box this close to an edge that cuts the region is probably a fragment
MAX_BOX_SIZE = 0.5  # a larger box is often part of an object, which a coarser grid sees whole

OUTPUT_BYTES_PER_PIXEL = 6  # the decoded RGB array, and its copy during conversion or orientation

PixelRegion = tuple[int, int, int, int]  # x1, y1, x2, y2


@dataclass(frozen=True, slots=True)
class TileLayout:
    """Where each tile lies in the oriented image. The last tile is the whole region."""

    image_size: Size
    regions: NDArray[np.float32]  # (tile_count, 4): x1, y1, x2, y2
    geometry: ImageGeometry  # of every tile in its network input


class _RetainedBudget(MemoryBudget):
    """Adds a decoder's output to its reservation in `budget`, and holds that until `stack` exits.

    A small region needs the image at up to full resolution, which outlives the decoder.
    """

    def __init__(
        self, budget: MemoryBudget, stack: ExitStack, select_size: Callable[[Size], Size]
    ) -> None:
        self._budget, self._stack, self._select_size = budget, stack, select_size

    @contextmanager
    def reserve(self, byte_count: int, image_size: Size) -> Iterator[None]:
        oriented_sizes = image_size, (image_size[1], image_size[0])  # the orientation is unknown
        pixel_count = max(math.prod(self._select_size(size)) for size in oriented_sizes)
        byte_count += OUTPUT_BYTES_PER_PIXEL * pixel_count
        self._stack.enter_context(self._budget.reserve(byte_count, image_size))
        yield


def list_grid_sizes(tiles: int) -> list[int]:
    """Return `tiles`, halved repeatedly down to 1, so that some grid suits every object size."""
    return [tiles >> shift for shift in range(tiles.bit_length())]


def count_tiles(tiles: int) -> int:
    """Return the number of network inputs for the option `tiles`, including the whole region."""
    return sum(grid_size**2 for grid_size in list_grid_sizes(tiles))


def preprocess_tiles(
    data: bytes | ImageArray,
    config: ModelConfig,
    tiles: int,
    roi: Region | None = None,
    memory_budget: MemoryBudget = PROCESS_MEMORY_BUDGET,
) -> tuple[list[ImageArray], TileLayout]:
    """Decode `data` once, at the resolution of the finest grid, and split it into network inputs.

    Args:
        data: An encoded image, or an RGB array shaped (height, width, 3).
        config: Provides the input shapes, the resize mode and the padding color.
        tiles: The size of the finest grid.
        roi: The region to split, or None for the image. It is clipped to the oriented image, and
            rounded outward to whole pixels.
        memory_budget: Holds the decoder's memory and the decoded image during the call.

    Returns:
        `count_tiles(tiles)` arrays shaped (input_height, input_width, 3), and their layout.

    Raises:
        ImageError: `data` cannot be decoded.
        RegionError: `roi` is outside the image.
    """
    select_size = partial(_compute_decode_size, config=config, tiles=tiles, roi=roi)
    with ExitStack() as stack:
        if isinstance(data, np.ndarray):
            pixels, size = data, _get_size(data)
        else:
            budget = _RetainedBudget(memory_budget, stack, select_size)
            pixels, size = decode_image(data, select_size, budget)
        if (region := _clip_region(roi, size)) is None:
            coordinates = ",".join(f"{value:g}" for value in roi or ())
            raise RegionError(f"roi: {coordinates} is outside the {size[0]}x{size[1]} image")
        return _split_region(_crop_region(pixels, size, region), size, region, config, tiles)


def merge_tile_candidates(
    candidates: Sequence[Candidates], layout: TileLayout, params: PostprocessParams
) -> Detections:
    """Drop the candidates that are probably fragments of objects, and apply NMS to the rest.

    Args:
        candidates: For each tile of `layout`, (candidate_count, 4 + class_count) in input pixels.
        layout: From `preprocess_tiles`.
        params: As for `postprocess_predictions`.

    Returns:
        Detections in the whole image's pixels, clipped to the region.
    """
    rows, region = np.concatenate(candidates), layout.regions[-1]
    tile_regions = layout.regions.repeat(list(map(len, candidates)), 0)
    tile_size = np.array(layout.geometry.original_size * 2, np.float32)
    fractions = layout.geometry.map_boxes_to_image(rows[:, :4]) / tile_size

    is_inner_edge = tile_regions != region
    is_near_edge = np.abs(fractions - (0, 0, 1, 1)) < EDGE_MARGIN
    is_large = (fractions[:, 2:] - fractions[:, :2]).max(1) > MAX_BOX_SIZE
    keep = ~(is_inner_edge & (is_near_edge | is_large[:, None])).any(1)

    starts, ends = np.tile(tile_regions[keep, :2], 2), np.tile(tile_regions[keep, 2:], 2)
    boxes = np.minimum(starts + fractions[keep] * (ends - starts), ends)
    return postprocess_predictions(boxes, rows[keep, 4:], params)


def _get_size(pixels: ImageArray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def _clip_region(roi: Region | None, size: Size) -> PixelRegion | None:
    """Return the pixels that `roi` covers in an image of `size`, or None if it covers none."""
    x1, y1, x2, y2 = roi or (0, 0, *size)
    left, top = max(0, math.floor(x1)), max(0, math.floor(y1))
    right, bottom = min(size[0], math.ceil(x2)), min(size[1], math.ceil(y2))
    return (left, top, right, bottom) if left < right and top < bottom else None


def _compute_tile_size(region: PixelRegion, config: ModelConfig) -> Size:
    """Return the size of each tile of `region` in a network input, before padding."""
    return compute_geometry((region[2] - region[0], region[3] - region[1]), config).resized_size


def _compute_grid_extent(tile_size: Size, grid_size: int) -> Size:
    """Return the width and height that a grid of overlapping tiles of `tile_size` covers."""
    span = 1 + (grid_size - 1) * (1 - OVERLAP)
    return round(tile_size[0] * span), round(tile_size[1] * span)


def _compute_decode_size(size: Size, config: ModelConfig, tiles: int, roi: Region | None) -> Size:
    """Downscale an image of `size` until its `roi` just fills the finest grid. Never upscale."""
    if (region := _clip_region(roi, size)) is None:
        return 1, 1
    width, height = _compute_grid_extent(_compute_tile_size(region, config), tiles)
    scale_x, scale_y = width / (region[2] - region[0]), height / (region[3] - region[1])
    if min(scale_x, scale_y) > 0.5:  # no decoder reduces by so little, so resize the region alone
        return size
    return round(size[0] * min(1, scale_x)), round(size[1] * min(1, scale_y))


def _crop_region(pixels: ImageArray, size: Size, region: PixelRegion) -> ImageArray:
    """Return the non-empty view of `region` in `pixels`, which is an image of `size`, resized."""
    scaled = np.multiply(region, _get_size(pixels) * 2) / (size * 2)
    x1, y1, x2, y2 = scaled.round().astype(int).tolist()
    left, top = min(x1, pixels.shape[1] - 1), min(y1, pixels.shape[0] - 1)
    return pixels[top : max(y2, top + 1), left : max(x2, left + 1)]


def _split_region(
    pixels: ImageArray, size: Size, region: PixelRegion, config: ModelConfig, tiles: int
) -> tuple[list[ImageArray], TileLayout]:
    """Split `pixels`, which show `region` of an image of `size`, from the finest grid up."""
    tile_size = width, height = _compute_tile_size(region, config)
    inputs, fractions = [], []
    for grid_size in list_grid_sizes(tiles):
        extent = _compute_grid_extent(tile_size, grid_size)
        resized = resize_image(pixels, _get_size(pixels), extent)
        if resized.size < pixels.size:  # the next grid resizes fewer pixels
            pixels = resized
        offsets = np.linspace(0, np.subtract(extent, tile_size), grid_size).round().astype(int)
        for top, left in product(offsets[:, 1].tolist(), offsets[:, 0].tolist()):
            # Copy, since a view would keep the decoded image alive outside the memory budget.
            tile = preprocess_image(resized[top : top + height, left : left + width].copy(), config)
            inputs.append(tile.pixels)
            fractions.append(np.divide((left, top, left + width, top + height), extent * 2))
    origin, region_size = region[:2], (region[2] - region[0], region[3] - region[1])
    regions = np.asarray(np.multiply(fractions, region_size * 2) + origin * 2, np.float32)
    return inputs, TileLayout(size, regions, tile.geometry)
