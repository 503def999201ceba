"""JPEG decoding at reduced scale."""

import io

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from model.errors import ImageError
from model.processing.formats import PEAK_BYTES_PER_PIXEL, TRUNCATED_MESSAGE
from model.processing.jpeg_segments import (
    check_scan_count,
    find_last_scan_end,
    has_restart_interval,
)
from model.processing.memory_budget import MemoryBudget
from model.processing.orientation import apply_orientation
from model.processing.resizing import compute_reduction_factor, resize_image
from model.types import ImageArray, Size

EOI_MARKER = b"\xff\xd9"
# libjpeg fills missing blocks with 128, which is darker after conversion from CMYK or YCCK.
MISSING_BLOCK_COLORS = frozenset((level,) * 3 for level in (128, 63, 64, 65))
# Arbitrary entropy-coded data, before and after each of the 8 restart markers.
SCAN_FILLER = (
    b"".join(bytes([*range(37, 255, 3), 0xFF, marker]) for marker in range(0xD0, 0xD8)) * 2
)


def decode_jpeg(
    image: JpegImageFile,
    data: bytes,
    target_size: Size,
    orientation: int,
    memory_budget: MemoryBudget,
) -> ImageArray:
    """Decode a JPEG at the smallest sufficient scale (1/8 to 1), then resize and orient it.

    Args:
        image: The header of `data`, from `open_image`, with no pixels loaded.
        data: The encoded file.
        target_size: The width and height to resize to, before `orientation` is applied.
        orientation: The EXIF orientation, 1 to 8.
        memory_budget: Holds the decoder's peak memory during the call.

    Returns:
        RGB pixels shaped (height, width, 3).

    Raises:
        ImageError: `data` is truncated, has too many scans, or would exceed `memory_budget`.
    """
    assert image.fp is not None
    scan_offset = image.fp.tell()  # Pillow stops parsing after the first scan header
    if _is_lossless(data, scan_offset):  # libjpeg scales only DCT-coded images
        factor = 1
    else:
        factor = min(8, *map(compute_reduction_factor, image.size, target_size, strict=True))
    is_multi_scan = _is_multi_scan(image, data, scan_offset)
    with memory_budget.reserve(_estimate_peak_bytes(image, is_multi_scan, factor), image.size):
        if is_multi_scan:
            check_scan_count(data, image.width * image.height)
        pixels = _decode_scaled(data, image.size, factor, is_multi_scan)
        pixels = resize_image(pixels, _measure_extent(pixels, image.size), target_size)
        return apply_orientation(pixels, orientation)


def _is_lossless(data: bytes, scan_offset: int) -> bool:
    """Return whether the scan header that ends at `scan_offset` has a predictor in Ss, and Se=0."""
    predictor, spectral_end = data[scan_offset - 3 : scan_offset - 1]
    return predictor > 0 and spectral_end == 0


def _is_multi_scan(image: JpegImageFile, data: bytes, scan_offset: int) -> bool:
    """Return whether `image` is progressive, or its first scan omits a component."""
    length = 6 + 2 * image.layers
    full_scan_header = bytes([0xFF, 0xDA, 0, length, image.layers])
    has_all_components = data.startswith(full_scan_header, scan_offset - length - 2)
    return bool(image.info.get("progressive")) or not has_all_components


def _estimate_peak_bytes(image: JpegImageFile, is_multi_scan: bool, factor: int) -> int:
    pixel_count = image.width * image.height
    byte_count = pixel_count * PEAK_BYTES_PER_PIXEL["JPEG"] // factor**2
    if is_multi_scan:  # libjpeg buffers every 16-bit coefficient at any scale
        sampling_factors = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
        byte_count += 2 * pixel_count * sum(sampling_factors) // max(sampling_factors)
    return byte_count


def _compute_scaled_size(size: Size, factor: int) -> Size:
    """Divide `size` by `factor`, rounding up as libjpeg does."""
    return -(-size[0] // factor), -(-size[1] // factor)


def _measure_extent(pixels: ImageArray, size: Size) -> tuple[float, float]:
    """Return the width and height that an image of `size` spans in `pixels`, before rounding."""
    decoded_size = pixels.shape[1], pixels.shape[0]
    for factor in (1, 2, 4, 8):
        if decoded_size == _compute_scaled_size(size, factor):
            return size[0] / factor, size[1] / factor
    return decoded_size


def _decode_scaled(data: bytes, size: Size, factor: int, is_multi_scan: bool) -> ImageArray:
    if not data.endswith(EOI_MARKER):
        # Some cameras omit the marker, or append zeros, which would decode as image data.
        data = data[: len(data.rstrip(b"\0")) + 8] + EOI_MARKER
    width, height = _compute_scaled_size(size, factor)
    try:
        pixels: ImageArray = simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
        if pixels.shape[:2] == (height, width):  # a tiny image may be decoded at another scale
            return pixels
    except ValueError as error:
        if "premature end" in str(error).lower():
            if not has_restart_interval(data):
                raise ImageError(TRUNCATED_MESSAGE) from None
            if is_multi_scan:
                raise ImageError("the image is corrupt or truncated: a scan ends early") from None
    # simplejpeg also rejects recoverable errors. Pillow ignores them, and missing data too.
    pixels = _decode_leniently(data, size, factor)
    if is_multi_scan or tuple(pixels[-1, -1]) in MISSING_BLOCK_COLORS:
        # Data after the last scan changes the pixels only if that scan is incomplete.
        extended = data[: find_last_scan_end(data)] + SCAN_FILLER + EOI_MARKER
        if not np.array_equal(pixels, _decode_leniently(extended, size, factor)):
            raise ImageError(TRUNCATED_MESSAGE)
    return pixels


def _decode_leniently(data: bytes, size: Size, factor: int) -> ImageArray:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        image.draft(None, (size[0] // factor, size[1] // factor))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
