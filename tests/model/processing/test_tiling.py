import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from model.config import ModelConfig
from model.errors import ImageTooLargeError, RegionError
from model.processing.memory_budget import MemoryBudget
from model.processing.preprocessing import preprocess_image
from model.processing.tiling import count_tiles, merge_tile_candidates, preprocess_tiles
from model.types import PostprocessParams
from tests.support.images import ASTRONAUT, encode_image, mean_absolute_error

SHAPES = ((96, 64), (64, 96), (80, 80))
CONFIG = ModelConfig(name="", network="", classes=("",), shapes=SHAPES, padding=(0, 0, 0))


def find_white_box(pixels):
    """Stand in for a network: return one candidate around the white pixels, if there are any."""
    rows, columns = (pixels[..., 0] > 127).nonzero()
    if not len(rows):
        return np.zeros((0, 5), np.float32)
    return np.float32([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 0.9]])


def detect_white_box(size, box, tiles, roi=None, config=CONFIG):
    image = Image.new("RGB", size)
    image.paste("white", box)
    inputs, layout = preprocess_tiles(encode_image(image), config, tiles, roi)
    return merge_tile_candidates(list(map(find_white_box, inputs)), layout, PostprocessParams())


def test_tile_count_includes_coarser_grids_and_whole_image():
    assert [count_tiles(tiles) for tiles in range(1, 9)] == [1, 5, 10, 21, 30, 46, 59, 85]


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.integers(1, 8),
    st.sampled_from(["letterbox", "centred", "stretch"]),
    st.sampled_from(["JPEG", "PNG"]),
    st.none() | st.tuples(*[st.floats(0, 0.99)] * 2, *[st.floats(0.001, 2)] * 2),
)
@example((1, 1), 8, "letterbox", "JPEG", None)
@example((30000, 1), 8, "letterbox", "JPEG", None)
@example((3, 30000), 3, "centred", "PNG", None)
@example((30000, 20), 1, "letterbox", "JPEG", (0, 0.99, 1, 1))
def test_tiles_have_one_input_shape_and_stay_in_region(size, tiles, resize, image_format, window):
    config, roi = CONFIG.model_copy(update={"resize": resize}), None
    if window:
        x, y, width, height = np.multiply(window, size * 2).tolist()
        roi = x, y, x + width, y + height
    data = encode_image(Image.new("RGB", size, "white"), image_format)
    inputs, layout = preprocess_tiles(data, config, tiles, roi)

    assert len(inputs) == len(layout.regions) == count_tiles(tiles)
    assert {pixels.shape[1::-1] for pixels in inputs} == {layout.geometry.input_shape}
    assert all(pixels.flags.c_contiguous and pixels.max() > 250 for pixels in inputs)
    assert layout.image_size == size
    region = layout.regions[-1]
    assert region == pytest.approx(np.minimum(roi or (0, 0, *size), size * 2), abs=1)
    finest_grid = layout.regions[: tiles**2]
    assert [*finest_grid[:, :2].min(0), *finest_grid[:, 2:].max(0)] == region.tolist()


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_tile_pixels_show_their_region_of_oriented_image(image_format, orientation):
    image, exif = ASTRONAUT.crop((0, 0, 512, 400)), Image.Exif()
    exif[0x0112] = image.getexif()[0x0112] = orientation
    data = encode_image(image, image_format, exif=exif)
    oriented = ImageOps.exif_transpose(image)
    inputs, layout = preprocess_tiles(data, CONFIG, 2, (60, 100, 360, 300))
    for pixels, region in zip(inputs, layout.regions.tolist(), strict=True):
        expected = oriented.resize(SHAPES[0], Image.Resampling.BILINEAR, tuple(region))
        assert mean_absolute_error(pixels, expected) < 8


def test_small_roi_is_read_at_full_resolution():
    pixels = np.random.default_rng(0).integers(0, 256, (600, 900, 3), np.uint8)
    expected = preprocess_image(pixels[300:364, 500:596], CONFIG).pixels
    for data in (pixels, encode_image(Image.fromarray(pixels), "BMP")):
        (actual,), _ = preprocess_tiles(data, CONFIG, 1, (500, 300, 596, 364))
        assert np.array_equal(actual, expected)
        assert not np.shares_memory(actual, pixels)


@pytest.mark.parametrize("resize", ["letterbox", "centred", "stretch"])
@pytest.mark.parametrize(
    ("tiles", "roi"), [(8, None), (1, (900, 500, 1100, 700)), (3, (700, 400, 9e9, 9e9))]
)
def test_small_object_is_reported_once_in_image_pixels(tiles, roi, resize):
    box, config = (1001, 603, 1061, 663), CONFIG.model_copy(update={"resize": resize})
    (actual,) = detect_white_box((1400, 800), box, tiles, roi, config).boxes
    assert actual == pytest.approx(box, abs=5)


def test_object_across_tile_edges_is_reported_without_fragments():
    box = (200, 150, 700, 450)
    (actual,) = detect_white_box((900, 600), box, 4).boxes
    assert actual == pytest.approx(box, abs=10)


@pytest.mark.parametrize(
    ("box", "expected_count"),
    [((0, 0, 20, 20), 1), ((80, 0, 96, 20), 0), ((0, 50, 20, 64), 0), ((5, 5, 60, 20), 0)],
    ids=["image edge", "right tile edge", "bottom tile edge", "large"],
)
def test_merge_keeps_only_small_boxes_away_from_inner_edges(box, expected_count):
    _, layout = preprocess_tiles(np.zeros((600, 900, 3), np.uint8), CONFIG, 2)
    candidates = [np.float32([[*box, 0.9]]), *[np.zeros((0, 5), np.float32)] * 4]
    detections = merge_tile_candidates(candidates, layout, PostprocessParams())
    assert len(detections.boxes) == expected_count


def test_boxes_are_clipped_to_roi():
    roi = (300, 200, 600, 400)
    assert detect_white_box((900, 600), (0, 0, 900, 600), 2, roi).boxes.tolist() == [list(roi)]


@pytest.mark.parametrize("roi", [(512, 0, 600, 10), (-20, -20, 0, 10), (0, 1e300, 10, 2e300)])
def test_roi_outside_image_raises_region_error(roi):
    with pytest.raises(RegionError, match=r"roi: .* is outside the 512x512 image"):
        preprocess_tiles(encode_image(ASTRONAUT), CONFIG, 2, roi)


def test_decoding_reserves_only_resolution_that_finest_grid_needs():
    data, budget = encode_image(Image.new("RGB", (3000, 2000))), MemoryBudget(2 << 20)
    tracemalloc.start()
    try:
        preprocess_tiles(data, CONFIG, 3, None, budget)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(ImageTooLargeError):
        preprocess_tiles(data, CONFIG, 3, (0, 0, 200, 200), budget)
    with pytest.raises(RegionError):
        preprocess_tiles(data, CONFIG, 3, (-9, -9, 0, 0), budget)
    with budget.reserve(2 << 20, (1, 1)):  # blocks if a reservation has leaked
        pass
