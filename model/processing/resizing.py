"""Antialiased resizing."""

import cv2
import numpy as np
from PIL import Image

from model.types import ImageArray, Size

cv2.setNumThreads(1)  # callers process one image per thread


def compute_reduction_factor(length: float, target_length: int) -> int:
    """Return the largest power of two with `length / factor >= target_length`, or else 1."""
    return 1 << max(0, int(length / target_length).bit_length() - 1)


def resize_image(
    source: ImageArray | Image.Image, extent: tuple[float, float], target_size: Size
) -> ImageArray:
    """Resize `source` to an RGB array (height, width, 3) of `target_size`.

    `extent` is the width and height of the image content in `source`. It is fractional after
    scaled JPEG decoding, which rounds the array's size up.
    """
    target_width, target_height = target_size
    factor_x = compute_reduction_factor(extent[0], target_width)
    factor_y = compute_reduction_factor(extent[1], target_height)
    if factor_x > 1 or factor_y > 1:  # box filter first, since bilinear sampling alone aliases
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
        source = image.reduce((factor_x, factor_y))
    pixels = np.asarray(source.convert("RGB") if isinstance(source, Image.Image) else source)
    scale_x, scale_y = target_width * factor_x / extent[0], target_height * factor_y / extent[1]
    if (scale_x, scale_y) != (1, 1):
        pixels = cv2.resize(pixels, None, fx=scale_x, fy=scale_y)
    return pixels[:target_height, :target_width]
