"""Decoding images to EXIF-oriented RGB pixels of a requested size, in bounded memory."""

from collections.abc import Callable

import numpy as np
from PIL import ImageFile, JpegImagePlugin

from model.errors import ImageError
from model.processing.formats import (
    TRUNCATED_MESSAGE,
    estimate_peak_bytes,
    load_opaque_8bit,
    open_image,
)
from model.processing.jpeg import decode_jpeg
from model.processing.memory_budget import MemoryBudget
from model.processing.orientation import apply_orientation, get_orientation, transpose_size
from model.processing.resizing import resize_image
from model.types import ImageArray, Size

PROCESS_MEMORY_BUDGET = MemoryBudget(max_bytes=1 << 30)


def decode_image(
    data: bytes | ImageArray,
    select_size: Callable[[Size], Size],
    memory_budget: MemoryBudget = PROCESS_MEMORY_BUDGET,
) -> tuple[ImageArray, Size]:
    """Decode an image, resize it and apply its EXIF orientation.

    Args:
        data: An encoded image, or an RGB video frame shaped (height, width, 3).
        select_size: Maps the oriented image's (width, height) to the output's.
        memory_budget: The call blocks until this has capacity for the decoder's peak memory.

    Returns:
        RGB pixels shaped (height, width, 3), and the oriented image's size before resizing.

    Raises:
        UnsupportedImageError: `data` is in none of the supported formats.
        ImageTooLargeError: Decoding needs more than the whole `memory_budget`.
        ImageError: `data` is corrupt or truncated.
    """
    if isinstance(data, np.ndarray):
        size = data.shape[1], data.shape[0]
        return resize_image(data, size, select_size(size)), size
    try:
        with open_image(data) as image:
            return _decode_pixels(image, data, select_size, memory_budget)
    except ImageError:
        raise
    except Exception as error:  # Pillow's plugins raise many exception types for invalid data
        if "truncated" in str(error).lower():
            raise ImageError(TRUNCATED_MESSAGE) from error
        raise ImageError(f"the image is corrupt: {error}") from error


def read_exif_orientation(data: bytes) -> int:
    """Return the EXIF orientation, 1 to 8, of encoded `data` that `decode_image` accepts."""
    with open_image(data) as image:
        return get_orientation(image)


def _decode_pixels(
    image: ImageFile.ImageFile,
    data: bytes,
    select_size: Callable[[Size], Size],
    memory_budget: MemoryBudget,
) -> tuple[ImageArray, Size]:
    def compute_sizes(stored_size: Size, orientation: int) -> tuple[Size, Size]:
        """Return the oriented size, and the size to resize to before orienting."""
        oriented_size = transpose_size(stored_size, orientation)
        return oriented_size, transpose_size(select_size(oriented_size), orientation)

    if isinstance(image, JpegImagePlugin.JpegImageFile):
        orientation = get_orientation(image)
        oriented_size, target_size = compute_sizes(image.size, orientation)
        return decode_jpeg(image, data, target_size, orientation, memory_budget), oriented_size

    with memory_budget.reserve(estimate_peak_bytes(image, data), image.size):
        opaque = load_opaque_8bit(image, data)
        orientation = get_orientation(image)
        oriented_size, target_size = compute_sizes(opaque.size, orientation)
        pixels = resize_image(opaque, opaque.size, target_size)
        return apply_orientation(pixels, orientation), oriented_size
