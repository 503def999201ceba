import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from model.config import ModelConfig
from model.processing.jpeg_header import MAX_PIXEL_COUNT, probe_baseline_jpeg
from model.processing.preprocessing import preprocess_image
from tests.support.images import CAT, CAT_JPEG, encode_image

CONFIG = ModelConfig(name="", network="", classes=("",), shapes=((320, 240), (240, 320)))
FRAME_OFFSET = CAT_JPEG.index(b"\xff\xc0")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_baseline_jpeg_has_the_cpu_geometry_and_no_exif(orientation, subsampling):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(CAT, exif=exif, subsampling=subsampling)
    jpeg = probe_baseline_jpeg(data, CONFIG)
    assert (jpeg.orientation, jpeg.geometry) == (
        orientation,
        preprocess_image(data, CONFIG).geometry,
    )
    stripped = Image.open(io.BytesIO(jpeg.data))
    assert "exif" not in stripped.info
    assert stripped.tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(
    "data",
    [
        encode_image(CAT, "PNG"),
        encode_image(CAT, progressive=True),
        encode_image(CAT, keep_rgb=True, subsampling=0),
        encode_image(CAT.convert("L")),
        encode_image(CAT.convert("CMYK")),
        encode_image(CAT.resize((16, 100))),
        CAT_JPEG[:-2],
        CAT_JPEG[:100] + b"\xff\xd9",
        CAT_JPEG[: FRAME_OFFSET + 5] + b"\x1f\x40" * 2 + CAT_JPEG[FRAME_OFFSET + 9 :],
        CAT_JPEG[: FRAME_OFFSET + 19] + CAT_JPEG[FRAME_OFFSET:],
    ],
    ids=[
        "PNG",
        "progressive",
        "RGB",
        "gray",
        "CMYK",
        "narrow",
        "no EOI",
        "no scan",
        "64 MP",
        "2 frames",
    ],
)
def test_other_images_are_left_to_the_cpu(data):
    assert probe_baseline_jpeg(data, CONFIG) is None


@given(st.dictionaries(st.integers(2, FRAME_OFFSET + 30), st.integers(0, 255), max_size=3))
def test_accepted_size_is_bounded_after_header_corruption(mutations):
    data = bytearray(CAT_JPEG)
    for offset, value in mutations.items():
        data[offset] = value
    jpeg = probe_baseline_jpeg(bytes(data), CONFIG)
    width, height = jpeg.geometry.original_size if jpeg else CAT.size
    assert 0 < width * height <= MAX_PIXEL_COUNT
