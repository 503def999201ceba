import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from model.config import ModelConfig
from model.processing.preprocessing import preprocess_image
from tests.support.images import encode_image

SHAPES = ((384, 288), (288, 384), (384, 256), (256, 384), (448, 256), (256, 448), (320, 320))
CONFIG = ModelConfig(name="", network="", classes=("",), shapes=SHAPES, padding=(0, 0, 0))


@pytest.mark.parametrize(
    ("size", "shape", "resized_size"),
    [
        ((500, 375), (384, 288), (384, 288)),
        ((333, 500), (256, 384), (256, 384)),
        ((1920, 1080), (448, 256), (448, 252)),
        ((1, 1), (320, 320), (320, 320)),
        ((30000, 20), (448, 256), (448, 1)),
        ((2, 9000), (256, 448), (1, 448)),
    ],
)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_preprocessing_selects_shape_with_closest_aspect_ratio(
    size, shape, resized_size, image_format
):
    preprocessed = preprocess_image(
        encode_image(Image.new("RGB", size, "white"), image_format), CONFIG
    )
    assert (
        preprocessed.geometry.original_size,
        preprocessed.geometry.resized_size,
        preprocessed.pixels.shape[1::-1],
    ) == (size, resized_size, shape)
    assert (preprocessed.pixels > 250).all(2).sum() == resized_size[0] * resized_size[1]


@given(
    st.integers(200, 2000), st.integers(200, 2000), st.sampled_from(["JPEG", "BMP"]), st.booleans()
)
@example(3073, 2305, "JPEG", False)  # the largest rounding error of resized_size decoding
@example(3073, 2305, "JPEG", True)
def test_rectangle_center_maps_back_to_image_coordinates(width, height, image_format, is_rotated):
    box = np.array([width * 0.6, height * 0.6, width * 0.9, height * 0.9]).round()
    image, exif = Image.new("L", (width, height)), Image.Exif()
    image.paste(255, tuple(box.astype(int).tolist()))
    if is_rotated and image_format == "JPEG":
        image, exif[0x0112] = image.rotate(180), 3
    preprocessed = preprocess_image(encode_image(image, image_format, exif=exif), CONFIG)

    intensity = preprocessed.pixels[..., 0] * (preprocessed.pixels[..., 0] > 12)
    center = [
        np.average(np.arange(profile.size) + 0.5, weights=profile)
        for profile in (intensity.sum(0), intensity.sum(1))
    ]
    error = (
        preprocessed.geometry.map_boxes_to_image(np.float32([center * 2]))[0, :2]
        - (box[:2] + box[2:]) / 2
    )
    input_pixel_size = width / preprocessed.geometry.resized_size[0]
    assert np.abs(error).max() < 0.2 * input_pixel_size


def test_mapped_boxes_are_clipped_to_image():
    preprocessed = preprocess_image(np.zeros((100, 400, 3), np.uint8), CONFIG)
    assert preprocessed.geometry.map_boxes_to_image(np.float32([[-9, -9, 999, 200]])).tolist() == [
        [0, 0, 400, 100]
    ]


@pytest.mark.parametrize(
    ("resize", "expected_box"),
    [("letterbox", [0, 0, 96, 24]), ("centred", [0, 20, 96, 44]), ("stretch", [0, 0, 96, 64])],
)
def test_box_mapping_round_trips_in_each_resize_mode(resize, expected_box):
    config = CONFIG.model_copy(update={"shapes": ((96, 64),), "resize": resize})
    preprocessed = preprocess_image(np.full((100, 400, 3), 255, np.uint8), config)
    assert list(Image.fromarray(preprocessed.pixels).getbbox()) == expected_box
    assert preprocessed.geometry.map_boxes_to_input(np.float32([[0, 0, 400, 100]])).tolist() == [
        expected_box
    ]
    assert preprocessed.geometry.map_boxes_to_image(np.float32([expected_box]))[0] == pytest.approx(
        [0, 0, 400, 100]
    )
