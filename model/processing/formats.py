"""The supported image formats: parsing their headers and loading their pixels with Pillow."""

import io
import math
import re
import sys
import warnings
from typing import Any

import pillow_heif
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from model.errors import ImageError, UnsupportedImageError
from model.processing.avif_header import read_coded_pixel_count
from model.processing.bit_depth import needs_low_bytes, reduce_color, reduce_grayscale
from model.processing.header_limits import (
    HEADER_FIELDS_MESSAGE,
    MAX_HEADER_FIELDS,
    check_tiff_tag_sizes,
    remove_gif_disposal,
)
from model.processing.jpeg_segments import read_bit_depth
from model.processing.orientation import has_xmp_orientation

# For each supported format, measured over decoding and `load_opaque_8bit`.
PEAK_BYTES_PER_PIXEL = {
    "JPEG": 8,
    "PNG": 8,
    "WEBP": 16,
    "AVIF": 16,
    "HEIF": 12,
    "GIF": 8,
    "BMP": 8,
    "TIFF": 12,
}
PEAK_BYTES_PER_LINE = 24  # row pointers and row buffers, which dominate in a very narrow image
# These distinguish a corrupt header from an unsupported format. BMP's "BM" can start any text.
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
UNSUPPORTED_JPEG_BIT_DEPTHS = frozenset(range(2, 17)) - {8}
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP and TIFF"
TRUNCATED_MESSAGE = "the image is truncated: its data ends before its last row"
MAX_TIFF_PLANES = 8
# Pillow keeps the high byte of a 16-bit color sample. The opposite byte order keeps the low byte.
COLOR_16BIT_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")
OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()  # load the plugins at import, not during the first request
# Pillow has no per-call form of these two settings, and `catch_warnings` is not thread-safe.
Image.MAX_IMAGE_PIXELS = None  # MemoryBudget is the limit, which admits a 200-megapixel JPEG
warnings.filterwarnings("ignore", module=r"PIL\.")  # keep malformed metadata out of the log


class _ReadLimitedBuffer(io.BytesIO):
    """Bounds header parsing, which Pillow does in Python, one read at a time, holding the GIL."""

    remaining_reads: float = MAX_HEADER_FIELDS

    def read(self, size: int | None = -1) -> bytes:
        self.remaining_reads -= 1
        if self.remaining_reads < 0:
            raise ImageError(HEADER_FIELDS_MESSAGE)
        return super().read(size)


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Parse the header of the encoded image `data`, without decoding its pixels.

    Raises:
        UnsupportedImageError: `data` is in none of the supported formats, or is a JPEG whose bit
            depth is not 8.
        ImageError: The header is corrupt or truncated. Pillow's own errors also propagate.
    """
    if data.startswith((b"GIF87a", b"GIF89a")) and len(data) > 13:
        data = remove_gif_disposal(data)
    elif data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        check_tiff_tag_sizes(data)
    buffer = _ReadLimitedBuffer(data)
    try:
        image = Image.open(buffer, formats=list(PEAK_BYTES_PER_PIXEL))
    except UnidentifiedImageError:
        if (
            re.match(SIGNATURES["JPEG"], data)
            and (bit_depth := read_bit_depth(data)) in UNSUPPORTED_JPEG_BIT_DEPTHS
        ):
            raise UnsupportedImageError(
                f"this JPEG has {bit_depth}-bit samples, and only 8-bit JPEG is supported; "
                "convert it to 8 bits, or to PNG or TIFF"
            ) from None
        for name, signature in SIGNATURES.items():
            if re.match(signature, data, re.DOTALL):
                raise ImageError(f"the {name} header is corrupt or truncated") from None
        raise UnsupportedImageError(
            f"this is not an image in a supported format: {FORMAT_NAMES}"
        ) from None
    if has_xmp_orientation(image):  # rename the property, keeping every offset
        return open_image(data.replace(b"tiff:Orientation", b"tiff:orientation"))
    if image.format == "TIFF":
        _check_tiff_coverage(image)
    buffer.remaining_reads = math.inf
    return image


def _check_tiff_coverage(image: ImageFile.ImageFile) -> None:
    """Reject surplus strips or tiles, each of which Pillow would decode over the previous ones."""
    boxes = [tile.extents for tile in image.tile if tile.extents]
    pixel_count = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
    if pixel_count > MAX_TIFF_PLANES * image.width * image.height:
        raise ImageError("the image is corrupt: it has more strips or tiles than its size allows")


def estimate_peak_bytes(image: ImageFile.ImageFile, data: bytes) -> int:
    """Return the peak memory of `load_opaque_8bit` for `image`, the header of `data`."""
    pixel_count = image.width * image.height
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # libtiff decodes whole tiles, which may be far larger than the image.
        tile_width = image.tag_v2.get(TiffImagePlugin.TILEWIDTH, 0)
        tile_height = image.tag_v2.get(TiffImagePlugin.TILELENGTH, 0)
        pixel_count = max(pixel_count, int(tile_width) * int(tile_height))
    elif image.format == "AVIF":
        pixel_count = max(pixel_count, read_coded_pixel_count(data))
    line_bytes = PEAK_BYTES_PER_LINE * (image.width + image.height)
    return pixel_count * PEAK_BYTES_PER_PIXEL[str(image.format)] + line_bytes


def load_opaque_8bit(image: ImageFile.ImageFile, data: bytes) -> Image.Image:
    """Decode the first frame to mode L or RGB, compositing transparency onto white.

    `image` is the header of `data`, from `open_image`, with no pixels loaded.
    """
    is_16bit_color = bool(
        image.tile and COLOR_16BIT_RAW_MODE.match(_get_raw_mode(image.tile[0].args))
    )
    color_key = image.info.get("transparency")
    if is_16bit_color and color_key is not None:
        # Pillow narrows the samples to 8 bits, but not the color key.
        image.info["transparency"] = tuple(channel >> 8 for channel in color_key)
    image.load()
    if image.mode[0] in "IF":  # `convert` would clip these samples
        sample_formats = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, (1,))
        return reduce_grayscale(image, is_unsigned=sample_formats[0] == 1)
    if is_16bit_color and color_key is None and needs_low_bytes(image):
        reduce_color(image, _load_low_bytes(data))
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(foreground, mask=foreground)
        return background
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _get_raw_mode(decoder_args: tuple[Any, ...] | str | None) -> str:
    return str(decoder_args[0] if isinstance(decoder_args, tuple) else decoder_args)


def _load_low_bytes(data: bytes) -> Image.Image:
    """Decode the low byte of each sample of the 16-bit color PNG or TIFF in `data`."""
    image = open_image(data)
    for index, tile in enumerate(image.tile):
        raw_mode = _get_raw_mode(tile.args)
        raw_mode = raw_mode[:-1] + OPPOSITE_BYTE_ORDERS[raw_mode[-1]]
        args = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
        image.tile[index] = tile._replace(args=args)
    image.load()
    return image
