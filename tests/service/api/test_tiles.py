"""The options `tiles` and `roi`, against real servers."""

import io

import numpy as np
import pytest
from PIL import Image

from model.processing.boxes import box_iou
from tests.support.fake_engine import FAKE_ENGINE_COMMAND, make_control_image
from tests.support.http import (
    assert_detections_close,
    detect,
    get_box_array,
    get_marker,
    post_control_image,
    start_post,
)
from tests.support.images import CAT, CAT_JPEG, encode_image
from tests.support.servers import run_yolod, wait_until

CAT_BOX = (1460, 700, 1610, 800)
ROI = "1400,650,1700,850"


def create_wide_scene():
    """A 1080p frame with one cat that is too small to detect in the whole image."""
    image = Image.new("RGB", (1920, 1080), "gray")
    image.paste(CAT.resize((150, 100)), CAT_BOX)
    return encode_image(image)


SCENE_JPEG = create_wide_scene()


@pytest.fixture(scope="module", params=[1, 2], ids=["in-process", "IPC"])
def limited_server(request):
    flags = "--workers", request.param, "--max-queue", 60, "--timeout", 2
    with run_yolod(*flags, program=FAKE_ENGINE_COMMAND) as server:
        yield server


def post_tiled(server, tiles, *args, **kwargs):
    image = make_control_image(*args, **kwargs)
    return server.http.post("/v1/detect", content=image, params={"tiles": tiles})


def wait_for_queue_depth(server, depth):
    wait_until(lambda: server.get_metric("yolod_queue_depth") == depth, 30)


def count_inputs(server):
    return server.get_metric("yolod_batch_size_sum")


@pytest.mark.parametrize(
    "options", [{"tiles": 4}, {"roi": ROI}, {"tiles": 2, "roi": "1100,500,9999,9999"}]
)
def test_small_object_is_detected_in_image_pixels(server, batching_server, options):
    assert detect(server, SCENE_JPEG, classes="cat")["detections"] == []
    result = detect(server, SCENE_JPEG, classes="cat", **options)
    assert (result["width"], result["height"]) == (1920, 1080)
    (detection,) = result["detections"]
    assert box_iou(get_box_array(detection), np.float32([CAT_BOX])) > 0.5
    assert_detections_close(detect(batching_server, SCENE_JPEG, classes="cat", **options), result)


@pytest.mark.parametrize(
    "route",
    [
        "/v1/detect/batch",
        "/v1/annotate",
        "/v1/vision/detection",
        "/v1/vision/custom/resnet18",
        "/hf/object-detection",
    ],
)
def test_every_route_applies_tiles_and_roi(server, route):
    def post(**options):
        return server.http.post(route, files={"image": SCENE_JPEG}, params=options)

    input_count, cat_count = (
        count_inputs(server),
        server.get_metric("yolod_detections_total", label="cat"),
    )
    response = post(tiles=2, roi=ROI).raise_for_status()
    assert count_inputs(server) == input_count + 5
    assert server.get_metric("yolod_detections_total", label="cat") > cat_count
    if route == "/v1/annotate":
        assert Image.open(io.BytesIO(response.content)).size == (1920, 1080)
    refused = post(tiles=9)
    assert (refused.status_code, "tiles: " in refused.text) == (422, True)
    operation = server.http.get("/openapi.json").json()["paths"][
        route.replace("resnet18", "{model}")
    ]["post"]
    assert {"tiles", "roi"} <= {parameter["name"] for parameter in operation["parameters"]}


@pytest.mark.parametrize(
    ("roi", "expected_message"),
    [
        ("1,2,3", "four finite numbers"),
        ("a,b,c,d", "four finite numbers"),
        ("0,0,nan,9", "four finite numbers"),
        ("0,0,1e999,9", "four finite numbers"),
        ("5,0,5,9", "is empty"),
        ("0,9,5,1", "is empty"),
        ("1920,0,2000,9", "1920,0,2000,9 is outside the 1920x1080 image"),
    ],
)
def test_invalid_roi_returns_422(server, roi, expected_message):
    response = server.http.post("/v1/detect", content=SCENE_JPEG, params={"roi": roi})
    assert response.status_code == 422
    assert response.json()["detail"].startswith("roi: ")
    assert expected_message in response.json()["detail"]


def test_roi_outside_one_file_fails_only_its_batch_entry(server):
    files = [("images", CAT_JPEG), ("images", SCENE_JPEG)]
    response = server.http.post("/v1/detect/batch", files=files, params={"roi": ROI})
    outside, inside = response.json()["results"]
    assert (outside["error"]["status"], inside["result"]["detections"][0]["label"]) == (422, "cat")


def test_tiles_that_never_fit_in_queue_return_422(limited_server):
    response = post_tiled(limited_server, 8)
    assert response.status_code == 422
    assert "85 network inputs for each image, and this server holds at most 60" in response.text


def test_batch_succeeds_with_more_tiles_in_total_than_queue_holds(limited_server):
    input_count = count_inputs(limited_server)
    files = [("images", make_control_image())] * 4
    response = limited_server.http.post("/v1/detect/batch?tiles=6", files=files)
    assert ["result" in entry for entry in response.json()["results"]] == [True] * 4
    assert count_inputs(limited_server) == input_count + 4 * 46
    wait_for_queue_depth(limited_server, 0)


@pytest.mark.parametrize("limited_server", [1], indirect=True)
def test_tiles_hold_permits_and_let_plain_request_overtake(limited_server, executor):
    input_count = count_inputs(limited_server)
    tiled = executor.submit(post_tiled, limited_server, 7, delay=0.1)
    wait_until(lambda: count_inputs(limited_server) > input_count, 30)
    assert limited_server.get_metric("yolod_queue_depth") == 59
    assert post_tiled(limited_server, 2).status_code == 503
    assert get_marker(post_control_image(limited_server, marker=33)) == 33
    assert count_inputs(limited_server) < input_count + 59
    assert tiled.result().status_code == 504
    wait_for_queue_depth(limited_server, 0)
    assert post_tiled(limited_server, 2).status_code == 200
    assert count_inputs(limited_server) < input_count + 59  # the remaining tiles were dropped


def test_disconnect_drops_remaining_tiles(limited_server):
    input_count = count_inputs(limited_server)
    with start_post(limited_server, make_control_image(delay=0.04), route="/v1/detect?tiles=7"):
        wait_for_queue_depth(limited_server, 59)
    wait_for_queue_depth(limited_server, 0)
    assert post_tiled(limited_server, 2).status_code == 200
    assert count_inputs(limited_server) < input_count + 59


def test_failed_tile_fails_its_request_only(limited_server):
    assert "non-finite" in post_tiled(limited_server, 6, "return NaN").json()["detail"]
    assert post_tiled(limited_server, 6).status_code == 200
