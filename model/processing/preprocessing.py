"""Resizing and padding an image to a model's input shape, and mapping boxes between the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from model.config import ModelConfig, Resize
from model.processing.decoding import PROCESS_MEMORY_BUDGET, decode_image
from model.processing.memory_budget import MemoryBudget
from model.types import ImageArray, Size


@dataclass(frozen=True)
class ImageGeometry:
    """Where an image lies in a network input. Sizes are (width, height)."""

    input_shape: Size
    original_size: Size  # of the EXIF-oriented image
    resized_size: Size  # before padding
    offset: Size  # the left and top padding

    def map_boxes_to_input(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map xyxy `boxes` (n, 4) from image coordinates to input coordinates."""
        scale = np.divide(self.resized_size * 2, self.original_size * 2)
        return np.asarray(boxes * scale + self.offset * 2, np.float32)

    def map_boxes_to_image(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map xyxy `boxes` (n, 4) from input to image coordinates, and clip them to the image."""
        offset, scale, limit = self._inverse_transform
        mapped: NDArray[np.float32] = np.minimum(np.maximum((boxes - offset) * scale, 0), limit)
        return mapped

    @cached_property
    def _inverse_transform(self) -> tuple[NDArray[np.float32], ...]:
        offset, resized_size, original_size = np.array(
            [self.offset * 2, self.resized_size * 2, self.original_size * 2], np.float32
        )
        return offset, original_size / resized_size, original_size


@dataclass(frozen=True, slots=True)
class PreprocessedImage:
    """An image resized and padded to an input shape."""

    pixels: ImageArray  # (input_height, input_width, 3)
    geometry: ImageGeometry


@dataclass(frozen=True, slots=True)
class EncodedJpeg:
    """A baseline JPEG whose header has been checked, for an engine to decode and resize."""

    data: NDArray[np.uint8]  # (byte_count,), with no EXIF segment
    orientation: int  # the EXIF orientation to apply, 1 to 8
    geometry: ImageGeometry


def compute_geometry(size: Size, config: ModelConfig) -> ImageGeometry:
    """Fit an oriented image of `size` into the closest of `config.shapes` in aspect ratio."""
    return _compute_geometry(size, config.shapes, config.resize)


@lru_cache(1024)  # a camera sends one size
def _compute_geometry(size: Size, shapes: tuple[Size, ...], resize: Resize) -> ImageGeometry:
    shape = choose_shape(size, shapes)
    width, height = shape if resize == "stretch" else compute_fit_size(size, shape)
    offset = ((shape[0] - width) // 2, (shape[1] - height) // 2) if resize == "centred" else (0, 0)
    return ImageGeometry(shape, size, (width, height), offset)


def preprocess_image(
    data: bytes | ImageArray,
    config: ModelConfig,
    memory_budget: MemoryBudget = PROCESS_MEMORY_BUDGET,
) -> PreprocessedImage:
    """Decode `data`, and resize and pad it to the closest of `config.shapes` in aspect ratio.

    Args:
        data: An encoded image, or an RGB array shaped (height, width, 3).
        config: Provides the input shapes, the resize mode and the padding color.
        memory_budget: As for `decode_image`.

    Raises:
        ImageError: `data` cannot be decoded.
    """
    pixels, size = decode_image(
        data, lambda size: compute_geometry(size, config).resized_size, memory_budget
    )
    geometry = compute_geometry(size, config)
    if geometry.resized_size != geometry.input_shape:
        (left, top), (height, width, _) = geometry.offset, pixels.shape
        right, bottom = (
            geometry.input_shape[0] - width - left,
            geometry.input_shape[1] - height - top,
        )
        margins = top, bottom, left, right
        padded = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=config.padding)
        pixels = np.asarray(padded)
    return PreprocessedImage(np.ascontiguousarray(pixels), geometry)


def choose_shape(size: Size, shapes: Sequence[Size]) -> Size:
    """Return the (width, height) in `shapes` whose aspect ratio is closest to that of `size`."""
    aspect = size[0] / size[1]
    return min(shapes, key=lambda s: max(aspect * s[1] / s[0], s[0] / s[1] / aspect))


def compute_fit_size(size: Size, shape: Size) -> Size:
    """Scale `size` to fit inside `shape`, preserving its aspect ratio."""
    scale = min(shape[0] / size[0], shape[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def limit_size(max_side: int, size: Size) -> Size:
    """Downscale `size`, preserving its aspect ratio, so that neither side exceeds `max_side`."""
    return size if max(size) <= max_side else compute_fit_size(size, (max_side, max_side))
