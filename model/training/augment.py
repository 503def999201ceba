"""Data augmentation: random affine and color transforms, mosaic and mixup."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from model.config import ModelConfig
from model.training.losses.targets import Targets
from model.types import ImageArray, Size

SCALE_RANGE, TILE_SCALE_RANGE = (0.6, 1.45), (0.45, 1.0)  # a scale of 1 fills the input
MAX_ASPECT_DISTORTION = 1.2
MIN_VISIBLE_FRACTION = 0.25  # of a box's area after cropping
MIN_BOX_SIDE = 3
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class Example(NamedTuple):
    """An image and the two sets of boxes that are transformed with it."""

    pixels: ImageArray
    targets: Targets
    teacher_cells: NDArray[np.float32]  # (cells, 5): x1, y1, x2, y2, index of the feature vector


def augment_example(
    example: Example,
    input_size: Size,
    config: ModelConfig,
    rng: np.random.Generator,
    tile_size: Size | None = None,
) -> Example:
    """Randomly scale, translate, flip and recolor `example`, dropping mostly cropped boxes.

    The result has the (width, height) `input_size`, or `tile_size` for a mosaic tile. `config`
    gives the resize mode and the padding color.
    """
    image_size, output_size = np.array(example.pixels.shape[1::-1]), tile_size or input_size
    bounds, ratios = np.array(output_size), input_size / image_size
    distortion = MAX_ASPECT_DISTORTION ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    fit_scale = ratios if config.resize == "stretch" else ratios.min()
    scale = fit_scale * rng.uniform(*TILE_SCALE_RANGE if tile_size else SCALE_RANGE) * distortion
    offset = (bounds - image_size * scale) * rng.random(2) + bounds * rng.uniform(-0.04, 0.04, 2)
    if rng.random() < 0.5:
        scale[0], offset[0] = -scale[0], bounds[0] - offset[0]

    # OpenCV's coordinates are pixel centers, while box coordinates are pixel edges.
    matrix = np.column_stack([np.diag(scale), offset + (scale - 1) / 2])
    recolored = cv2.transform(example.pixels, _sample_color_matrix(rng))
    warped = cv2.warpAffine(recolored, matrix, output_size, borderValue=config.padding)

    def transform_boxes(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        corners = np.sort(boxes[:, :4].reshape(-1, 2, 2) * scale + offset, axis=1)
        clipped = corners.clip(0, bounds)
        sizes, clipped_sizes = corners[:, 1] - corners[:, 0], clipped[:, 1] - clipped[:, 0]
        keep = clipped_sizes.prod(1) >= MIN_VISIBLE_FRACTION * sizes.prod(1)
        keep &= clipped_sizes.min(1) >= MIN_BOX_SIDE
        transformed = np.column_stack([clipped.reshape(-1, 4), boxes[:, 4]])[keep]
        return np.asarray(transformed, np.float32)

    return Example(
        np.asarray(warped, np.uint8),
        transform_boxes(example.targets),
        transform_boxes(example.teacher_cells),
    )


def apply_mosaic(
    examples: Sequence[Example], input_size: Size, config: ModelConfig, rng: np.random.Generator
) -> Example:
    """Augment four `examples` and tile them around a random point of an `input_size` image.

    See Bochkovskiy et al., "YOLOv4", 2020.
    """
    width, height = input_size
    x, y = (int(side * rng.uniform(0.3, 0.7)) for side in input_size)
    regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    pixels, targets, teacher_cells = np.empty((height, width, 3), np.uint8), [], []
    for example, (left, top, right, bottom) in zip(examples, regions, strict=True):
        tile = augment_example(example, input_size, config, rng, (right - left, bottom - top))
        offset = np.array([left, top, left, top, 0], np.float32)
        pixels[top:bottom, left:right] = tile.pixels
        targets.append(tile.targets + offset)
        teacher_cells.append(tile.teacher_cells + offset)
    return Example(pixels, np.concatenate(targets), np.concatenate(teacher_cells))


def apply_mixup(first: Example, second: Example) -> Example:
    """Average two images of equal size and keep the boxes of both (Zhang et al., 2018)."""
    return Example(
        np.asarray(cv2.addWeighted(first.pixels, 0.5, second.pixels, 0.5, 0)),
        np.concatenate([first.targets, second.targets]),
        np.concatenate([first.teacher_cells, second.teacher_cells]),
    )


def _sample_color_matrix(rng: np.random.Generator) -> NDArray[np.float64]:
    """Return random saturation, color cast, contrast and brightness as one 3x4 matrix."""
    saturation, contrast = rng.uniform(0.6, 1.4), rng.uniform(0.75, 1.25)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS
    gain = rng.uniform(0.94, 1.06, (3, 1)) * contrast
    offset = 115 * (1 - contrast) + rng.uniform(-24, 24)
    return np.column_stack([gain * saturation_matrix, np.full(3, offset)])
