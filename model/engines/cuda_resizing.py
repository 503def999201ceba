"""Batched resizing, orientation and padding with torch, equivalent to `preprocess_image`.

Box-reduced images lie in one flat pool of RGBX pixels, and each has a sampling table. One gather
then resizes a batch of mixed sizes, with tensor shapes that depend only on the input shape.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from model.processing.orientation import transpose_size
from model.processing.preprocessing import ImageGeometry
from model.processing.resizing import compute_reduction_factor
from model.types import Size

WEIGHT_SCALE = 2048  # the fixed-point unit of interpolation weights, as in OpenCV
BYTES_PER_PIXEL = 4  # RGBX, so that a gather reads a pixel as one int32


class ResizePlan(NamedTuple):
    """How to turn a decoded image into a network input. Sizes are before orientation."""

    source_size: Size
    factors: Size  # of the box reduction
    reduced_size: Size
    # (4, input_width + input_height): for each input column, then each row, the pool offsets of
    # the two pixels to interpolate, the second one's weight, and whether it is padding.
    table: NDArray[np.int32]


@lru_cache(1024)  # a camera sends one size
def plan_resize(geometry: ImageGeometry, orientation: int) -> ResizePlan:
    """Plan the resizing of an image with the EXIF `orientation` into `geometry`."""
    width, height = transpose_size(geometry.original_size, orientation)
    target_width, target_height = transpose_size(geometry.resized_size, orientation)
    factors = (
        compute_reduction_factor(width, target_width),
        compute_reduction_factor(height, target_height),
    )
    reduced_size = -(-width // factors[0]), -(-height // factors[1])
    strides = transpose_size((1, reduced_size[0]), orientation)
    is_flipped = orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)
    tables = []
    for axis, factor in enumerate(transpose_size(factors, orientation)):
        extent, length = geometry.original_size[axis] / factor, geometry.resized_size[axis]
        index = np.arange(geometry.input_shape[axis]) - geometry.offset[axis]
        is_padding = (index < 0) | (index >= length)
        if is_flipped[axis]:
            index = length - 1 - index
        position = np.clip((index + 0.5) * extent / length - 0.5, 0, np.ceil(extent) - 1)
        low, high = np.floor(position), np.ceil(position)
        weight = np.rint((position - low) * WEIGHT_SCALE)
        tables.append(np.stack([low * strides[axis], high * strides[axis], weight, is_padding]))
    return ResizePlan((width, height), factors, reduced_size, np.hstack(tables).astype(np.int32))


def reduce_into_pool(images: Sequence[Tensor], plan: ResizePlan, pool: Tensor, offset: int) -> None:
    """Box-reduce uint8 `images` (3, height, width) of one `plan` into the flat uint8 `pool`.

    They are written consecutively, starting at pixel `offset`.
    """
    batch = torch.stack(list(images)) if len(images) > 1 else images[0][None]
    if plan.factors != (1, 1):  # CUDA has no integer pooling; the sums are in float32
        batch = functional.avg_pool2d(batch.half(), plan.factors[::-1], ceil_mode=True).round_()
    width, height = plan.reduced_size
    strides = (height * width * BYTES_PER_PIXEL, 1, width * BYTES_PER_PIXEL, BYTES_PER_PIXEL)
    pool.as_strided(batch.shape, strides, offset * BYTES_PER_PIXEL).copy_(batch)


def gather_pixels(pool: Tensor, offsets: Tensor) -> Tensor:
    """Return the RGB pixels (*offsets.shape, 3) at the int32 pixel `offsets` of `pool`."""
    pixels = pool.view(torch.int32).index_select(0, offsets.flatten())
    return pixels.view(torch.uint8).view(*offsets.shape, BYTES_PER_PIXEL)[..., :3]


def sample_bilinear(pool: Tensor, tables: Tensor, padding: Tensor, output: Tensor) -> None:
    """Resize and pad a batch from `pool`.

    Args:
        pool: The flat uint8 pool of reduced images.
        tables: (batch, 4, width + height): each image's `ResizePlan.table`, with the image's
            offset in `pool` added to the offsets of its rows.
        padding: The uint8 padding color, (3,).
        output: Receives uint8 pixels (batch, height, width, 3).
    """
    width = output.shape[2]
    left, right, x_weight, x_is_padding = tables[:, :, None, :width].unbind(1)
    top, bottom, y_weight, y_is_padding = tables[:, :, width:, None].unbind(1)
    upper, lower = (
        gather_pixels(pool, row + left)
        .float()
        .lerp_(gather_pixels(pool, row + right).float(), x_weight[..., None] / WEIGHT_SCALE)
        for row in (top, bottom)
    )
    pixels = upper.lerp_(lower, y_weight[..., None] / WEIGHT_SCALE).round_().to(torch.uint8)
    is_padding = x_is_padding.bool() | y_is_padding.bool()
    torch.where(is_padding[..., None], padding, pixels, out=output)
