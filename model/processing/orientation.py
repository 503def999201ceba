"""Reading and applying the EXIF orientation tag."""

from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from model.types import ImageArray, Size


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation (1 to 8) to apply to `image`, or 1 if it is absent or invalid.

    `Image.getexif` is not used, since it falls back to XMP, which browsers ignore. Pillow applies
    a TIFF's orientation in `load`, and then removes the tag.
    """
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _validate_orientation(image.tag_v2.get(ExifTags.Base.Orientation))
    if image.format == "PNG" and "exif" not in image.info:
        image.load()  # the eXIf chunk may follow the pixel data
    payload = image.info.get("exif")
    if payload is None and (profile := image.info.get("Raw profile type exif")):
        with suppress(ValueError):  # ImageMagick's PNG text chunk: 3 header lines, then hex digits
            payload = bytes.fromhex("".join(profile.split("\n")[3:]))
    return parse_exif_orientation(payload) if payload else 1


def has_xmp_orientation(image: Image.Image) -> bool:
    """Return whether `image` is a TIFF that Pillow's `load` would orient by its XMP."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and ExifTags.Base.Orientation not in image.tag_v2
        and ExifTags.Base.Orientation in image.getexif()
    )


def parse_exif_orientation(payload: bytes) -> int:
    """Return the orientation (1 to 8) in an EXIF `payload`, or 1 if it is absent or invalid."""
    try:
        exif = Image.Exif()
        exif.load(payload)
        value = exif.get(ExifTags.Base.Orientation, 1)
    except Exception:  # corrupt metadata does not invalidate the pixels
        return 1
    return _validate_orientation(value)


def _validate_orientation(value: Any) -> int:
    return int(value) if value in range(1, 9) else 1


def transpose_size(size: Size, orientation: int) -> Size:
    """Swap the width and height in `size` if `orientation` transposes the image."""
    return (size[1], size[0]) if orientation >= 5 else size


def apply_orientation(pixels: ImageArray, orientation: int) -> ImageArray:
    """Transpose and flip `pixels` (height, width, 3) as the EXIF `orientation` specifies."""
    if orientation >= 5:
        pixels = np.asarray(cv2.transpose(pixels))
    flip_code = (None, 1, -1, 0)[(orientation - 1) % 4]  # none, horizontal, both, vertical
    return pixels if flip_code is None else np.asarray(cv2.flip(pixels, flip_code))
