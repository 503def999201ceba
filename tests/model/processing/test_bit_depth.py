import cv2
import numpy as np
import pytest
from PIL import Image

from model.processing.decoding import decode_image
from tests.support.image_files import build_tiff, encode_16bit_color
from tests.support.images import ASTRONAUT, encode_image, mean_absolute_error

COLOR = np.asarray(ASTRONAUT.resize((300, 260)))
GRAY = np.asarray(Image.fromarray(COLOR).convert("L"))


def decode_full_size(data):
    return decode_image(data, lambda size: size)[0]


def decode_samples(samples):
    return decode_full_size(encode_image(Image.fromarray(samples), "TIFF"))[..., 0]


def map_to_range(pixels, low, high, dtype):
    samples = low + pixels / 255 * (high - low)
    return (samples if dtype == "f4" else samples.round()).astype(dtype)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4", "f4"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_grayscale_equals_8bit_at_every_bit_depth(bit_depth, dtype):
    assert (decode_samples(map_to_range(GRAY, 0, 2**bit_depth - 1, dtype)) == GRAY).all()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (29315, 31015, "u2"),  # centikelvin
        (7600, 8400, "u2"),  # a 14-bit thermal sensor
        (-1000, 3000, "i4"),
        (0, 2**31 - 1, "i4"),
        (18, 37, "f4"),  # Celsius
        (291, 310, "f4"),  # kelvin
        (-1, 1, "f4"),
        (0, 1e-6, "f4"),
    ],
)
def test_other_value_range_is_stretched_despite_outliers(low, high, dtype):
    samples = map_to_range(GRAY, low, high, dtype)
    limits = np.finfo(dtype) if dtype == "f4" else np.iinfo(dtype)
    samples[5, ::30], samples[:2] = limits.max, limits.min  # hot pixels, and dead rows
    pixels = decode_samples(samples)
    assert mean_absolute_error(pixels[6:], GRAY[6:]) < 3
    assert (pixels[5, ::30] == 255).all()
    assert (pixels[:2] == 0).all()


def test_unsigned_32bit_samples_do_not_wrap():
    tags = {256: [300], 257: [260], 258: [32], 262: [1], 273: [8]}
    data = build_tiff(tags, map_to_range(GRAY, 0, 2**32 - 1, "<u4").tobytes())
    assert mean_absolute_error(decode_full_size(data)[..., 0], GRAY) < 3


@pytest.mark.parametrize(("value", "expected"), [(np.nan, 0), (-np.inf, 0), (np.inf, 255)])
def test_non_finite_samples_do_not_affect_others(value, expected):
    samples = map_to_range(GRAY, 0, 1, "f4")
    samples[:50] = value
    pixels = decode_samples(samples)
    assert (pixels[:50] == expected).all()
    assert (pixels[50:] == GRAY[50:]).all()
    assert (decode_samples(samples[:50]) == expected).all()


@pytest.mark.parametrize(("full_scale", "dtype"), [(65535, "u2"), (65280, "u2"), (1, "f4")])
@pytest.mark.parametrize(
    "pixels", [GRAY // 8, GRAY // 8 + 200, GRAY * 0], ids=["dark", "bright", "black"]
)
def test_widened_8bit_image_is_not_stretched(pixels, full_scale, dtype):
    assert (decode_samples(map_to_range(pixels, 0, full_scale, dtype)) == pixels).all()


def test_dark_frame_noise_stays_dark():
    noise = np.random.default_rng(0).integers(60, 68, (64, 64), np.uint16)
    assert decode_samples(noise).max() < 32


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize(
    "encoding", [(".png",), (".tiff",), (".tiff", cv2.IMWRITE_TIFF_COMPRESSION, 1)]
)
def test_16bit_color_equals_8bit_at_every_bit_depth(encoding, bit_depth, has_alpha):
    samples = map_to_range(COLOR, 0, 2**bit_depth - 1, "u2")
    if has_alpha:
        samples = np.dstack([samples, np.full_like(GRAY, 65535, "u2")])
    assert (decode_full_size(encode_16bit_color(samples, *encoding)) == COLOR).all()
