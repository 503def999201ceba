"""Reducing 16-bit, 32-bit and floating-point samples to 8 bits.

Files rarely state how much of their sample type they use: a 16-bit file may hold 10-bit data, or
temperatures in a band of 2% of its range. The range is therefore estimated from the samples.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ValueRange = tuple[float, float]  # the sample values that become 0 and 255

FULL_SCALES = tuple((1 << bit_depth) - 1 for bit_depth in (8, 10, 12, 14, 16))
OUTLIER_PERCENT = 0.1  # at each end of the histogram, such as hot pixels
MIN_SCALE_FRACTION = 0.25  # samples that span less of their full scale are stretched
MIN_INTEGER_SPAN = 64  # limits the gain to 4, so that the noise of a dark frame stays dark
SUBSAMPLE_SIDE = 256
BAND_PIXEL_COUNT = 1 << 16  # bounds the memory of floating-point intermediates


def reduce_grayscale(image: Image.Image, is_unsigned: bool) -> Image.Image:
    """Convert `image` from mode I, I;16 or F to L. NaN becomes black, and a color key white.

    `is_unsigned` marks unsigned 32-bit samples, which Pillow loads as signed.
    """

    def read_samples(region: Image.Image) -> NDArray[Any]:
        samples = np.asarray(region)
        return samples.view(np.uint32) if is_unsigned and image.mode == "I" else samples

    value_range = estimate_value_range(read_samples(_subsample(image)))
    color_key = image.info.get("transparency")
    output = Image.new("L", image.size)
    for box in _iter_bands(image):
        samples = read_samples(image.crop(box))
        gray = _scale_samples(samples, value_range)
        if color_key is not None:
            gray[samples == color_key] = 255
        output.paste(Image.fromarray(gray), box)
    return output


def needs_low_bytes(high_bytes: Image.Image) -> bool:
    """Return whether a 16-bit color image spans too little of its range to use `high_bytes`."""
    samples = np.asarray(_subsample(high_bytes))[..., :3]
    low, high = np.percentile(samples, (OUTLIER_PERCENT, 100 - OUTLIER_PERCENT))
    return bool(high - low < 256 * MIN_SCALE_FRACTION)


def reduce_color(high_bytes: Image.Image, low_bytes: Image.Image) -> None:
    """Overwrite the RGB channels of `high_bytes` with the 8-bit form of the 16-bit samples."""

    def join_bytes(high: Image.Image, low: Image.Image) -> NDArray[np.uint16]:
        samples = np.asarray(high, np.uint16) << 8 | np.asarray(low)
        return np.asarray(samples[..., :3], np.uint16)

    value_range = estimate_value_range(join_bytes(_subsample(high_bytes), _subsample(low_bytes)))
    for box in _iter_bands(high_bytes):
        band = high_bytes.crop(box)
        pixels = np.array(band)
        pixels[..., :3] = _scale_samples(join_bytes(band, low_bytes.crop(box)), value_range)
        high_bytes.paste(Image.fromarray(pixels), box)


def estimate_value_range(samples: NDArray[Any]) -> ValueRange:
    """Return the values in `samples` to map to 0 and 255.

    This is the smallest full scale that holds the samples (1.0, or 8 to 16 bits) if they span a
    quarter of it, and else their own range. Outliers and non-finite values are ignored.
    """
    is_float = samples.dtype.kind == "f"
    values = samples[np.isfinite(samples)].astype(np.float64)
    if values.size == 0:
        return 0, 1
    for scale in (1,) if is_float else (65535, 65280):  # 8-bit data that was widened is exact
        levels = values * (255 / scale)
        if values.any() and np.abs(levels - levels.round().clip(0, 255)).max() < 1e-4:
            return 0, scale
    if (is_above_minimum := values > values.min()).any():
        values = values[is_above_minimum]  # the minimum often marks dead pixels or missing data
    low, high = np.percentile(values, (OUTLIER_PERCENT, 100 - OUTLIER_PERCENT), method="nearest")
    # Filtering makes floating-point samples overshoot their full scale at both ends.
    limit, scales = (high / 2, (1, *FULL_SCALES)) if is_float else (high, FULL_SCALES)
    full_scale = next((scale for scale in scales if limit <= scale), math.inf)
    is_in_scale = low >= -0.1 * full_scale and high <= 1.25 * full_scale < math.inf
    if is_in_scale and high - low >= MIN_SCALE_FRACTION * full_scale:
        return 0, full_scale
    if high == low:
        return min(0, low), full_scale if is_in_scale else max(1, high)
    return low, high if is_float else max(high, low + MIN_INTEGER_SPAN)


def _scale_samples(samples: NDArray[Any], value_range: ValueRange) -> NDArray[np.uint8]:
    low, high = value_range
    with np.errstate(invalid="ignore"):  # a signaling NaN
        levels = (samples.astype(np.float64) - low) * (255 / (high - low))
    return np.asarray(np.nan_to_num(levels.clip(0, 255), copy=False).round(), np.uint8)


def _subsample(image: Image.Image) -> Image.Image:
    size = min(image.width, SUBSAMPLE_SIDE), min(image.height, SUBSAMPLE_SIDE)
    return image.resize(size, Image.Resampling.NEAREST)


def _iter_bands(image: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Yield boxes of at most `BAND_PIXEL_COUNT` pixels that cover `image`."""
    width = min(image.width, BAND_PIXEL_COUNT)
    height = BAND_PIXEL_COUNT // width
    for top in range(0, image.height, height):
        for left in range(0, image.width, width):
            yield left, top, min(left + width, image.width), min(top + height, image.height)
