"""The demo page and /docs, in real headless Chromium and Firefox."""

import base64
import io
import json
import re
import subprocess
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.support.browsers import run_chromium, run_firefox
from tests.support.fake_engine import make_control_image
from tests.support.http import API_KEY, detect, get_box_array
from tests.support.images import ASTRONAUT_JPEG, CAT_JPEG, mean_absolute_error
from tests.support.labels import assert_labels_are_clear

# Every rotation and reflection of these four gray levels differs from the others.
QUADRANTS = Image.fromarray(np.uint8([[0, 85], [170, 255]])).resize((96, 64), 0).convert("RGB")
# The transposition that each EXIF orientation undoes.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
RECORD_TRACKS_SCRIPT = """() => {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  window.tracks = [];
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = await getUserMedia(constraints);
    tracks.push(...stream.getTracks());
    await window.permissionPrompt?.promise;
    return stream;
  };
}"""
GET_RECTANGLES_SCRIPT = """nodes => nodes.map(node => node.getBoundingClientRect())
  .map(({left, top, right, bottom}) => [left, top, right, bottom])"""
VIEWPORT = {"width": 900, "height": 600}
PHONE_VIEWPORT = {"width": 360, "height": 700}
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def shared_page():
    with run_chromium() as browser:
        yield browser.new_page(viewport=VIEWPORT)


@pytest.fixture
def blank_page(shared_page):
    """Fails the test on an uncaught exception, or on a request to another host."""
    errors = []

    def record_error(error):
        errors.append(error)

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:")):
            errors.append(request.url)

    shared_page.on("pageerror", record_error)
    shared_page.on("request", check_request)
    yield shared_page
    shared_page.unroute_all(behavior="ignoreErrors")
    shared_page.context.set_offline(False)
    shared_page.set_viewport_size(VIEWPORT)
    shared_page.remove_listener("pageerror", record_error)
    shared_page.remove_listener("request", check_request)
    assert not errors


@pytest.fixture
def page(blank_page, server):
    blank_page.goto(server.url)
    blank_page.wait_for_selector("#classes label")
    return blank_page


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Files that the server decodes to QUADRANTS: each orientation, format and animated format."""
    directory = tmp_path_factory.mktemp("images")
    cases = [("WEBP", orientation) for orientation in STORED_TRANSPOSITIONS]
    for image_format, orientation in [*cases, ("JPEG", 6), ("PNG", 8), ("TIFF", 3), ("AVIF", 6)]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = QUADRANTS.transpose(STORED_TRANSPOSITIONS[orientation])
        stored.save(directory / f"orientation-{orientation}.{image_format}", exif=exif)
    for image_format in ("HEIF", "BMP"):
        QUADRANTS.save(directory / f"plain.{image_format}")
    for image_format in ("GIF", "WEBP", "PNG"):
        frames = {"append_images": [QUADRANTS.rotate(180)], "duration": [20, 60_000]}
        QUADRANTS.save(directory / f"animated.{image_format}", save_all=True, **frames)
    return sorted(directory.iterdir())


def select_browser_samples(paths):
    """One file for each way in which a browser's decoder differs from the server's."""
    names = "orientation-6.WEBP", "plain.HEIF", "animated.GIF"
    return [paths[0].with_name(name) for name in names]


def upload_file(page, data, name="image.jpg"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/jpeg", "buffer": data})


def drop_path(page, path):
    """Drop `path` as the operating system does, so the page gets a file that is backed by disk."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": event_type, "x": 99, "y": 300, "data": data}
        )
    session.detach()


def drag_region(page, start, end, pointer="mouse"):
    """Drag between two points, given as fractions of the image's width and height."""
    frame = page.locator("#frame").bounding_box()
    start, end = (
        {"x": frame["x"] + x * frame["width"], "y": frame["y"] + y * frame["height"]}
        for x, y in (start, end)
    )
    if pointer == "mouse":
        page.mouse.move(**start)
        page.mouse.down()
        page.mouse.move(**end)
        page.mouse.up()
        return
    session = page.context.new_cdp_session(page)
    for event_type, points in [("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])]:
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.detach()


def read_shown_region(page):
    """Wait for a result that has the option `roi`, and return its four values."""
    expect(page.locator("#curl")).to_contain_text("roi=")
    query = parse_qs(urlsplit(page.inner_text("#curl").split("'")[-2]).query)
    return list(map(int, query["roi"][0].split(",")))


def get_preview_selector(path):
    return f'#frame:not([hidden]) #image[alt="{path.name}"]'


def assert_shows_quadrants(screenshot, path):
    actual = Image.open(io.BytesIO(screenshot)).convert("RGB")
    assert actual.width / actual.height == pytest.approx(1.5, abs=0.02), path.name
    assert mean_absolute_error(actual.resize(QUADRANTS.size), QUADRANTS) < 12, path.name


def test_preview_route_returns_analyzed_pixels(server, image_paths):
    for path in image_paths:
        assert_shows_quadrants(
            server.http.post("/preview", content=path.read_bytes()).content, path
        )


def test_chromium_shows_analyzed_pixels(page, image_paths):
    for path in select_browser_samples(image_paths):
        page.set_input_files("#file", path)
        region = page.wait_for_selector(get_preview_selector(path)).bounding_box()
        assert_shows_quadrants(page.screenshot(clip=region, type="jpeg"), path)


def test_firefox_shows_analyzed_pixels(server, image_paths, tmp_path):
    with run_firefox(tmp_path) as firefox:
        firefox.send_command("Navigate", url=server.url)
        file_input = firefox.find_element("#file")
        for path in select_browser_samples(image_paths):
            firefox.send_command("ElementSendKeys", id=file_input, text=str(path))
            assert_shows_quadrants(firefox.take_screenshot(get_preview_selector(path)), path)


def test_drawn_box_and_curl_command_match_api_response(page, server, tmp_path):
    name = "<img src=x onerror=alert(1)> it's $HOME.jpg"
    upload_file(page, ASTRONAUT_JPEG, name)
    expect(page.locator("#labels span").first).to_contain_text("person")
    image, box = page.locator("#image").bounding_box(), page.locator(".box").last.bounding_box()
    left, top = box["x"] - image["x"], box["y"] - image["y"]
    drawn_box = [
        512 * x / image["width"] for x in (left, top, left + box["width"], top + box["height"])
    ]
    assert drawn_box == pytest.approx(
        get_box_array(detect(server, ASTRONAUT_JPEG)["detections"][0])[0], abs=1
    )
    expect(page.locator("#timing")).to_contain_text(" ms")

    assert page.locator("main img").count() == 1
    (tmp_path / name).write_bytes(ASTRONAUT_JPEG)
    response = subprocess.check_output(page.inner_text("#curl"), shell=True, cwd=tmp_path)
    assert json.loads(response) == json.loads(page.inner_text("#json"))


def test_labels_stay_inside_the_image_and_clear_of_small_boxes_after_resize(page):
    origins = [(x, y) for x in (0, 900, 940, 980, 1890) for y in (0, 500, 530, 560, 1060)]
    boxes = [{"x1": x, "y1": y, "x2": x + 30, "y2": y + 20} for x, y in origins]
    detections = [{"label": "motorbike", "class_id": 0, "score": 0.5, "box": box} for box in boxes]
    result = {"width": 1920, "height": 1080, "detections": detections}
    page.route("**/v1/detect?*", lambda route: route.fulfill(json=result))
    upload_file(page, CAT_JPEG)
    expect(page.locator("#count")).to_have_text("25 objects")
    for viewport in (VIEWPORT, PHONE_VIEWPORT):
        page.set_viewport_size(viewport)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        labels, drawn_boxes, (bounds,) = (
            page.locator(selector).evaluate_all(GET_RECTANGLES_SCRIPT)
            for selector in ("#labels span:visible", ".box", "#frame")
        )
        assert len(labels) >= 6
        assert_labels_are_clear(labels, drawn_boxes, bounds)


@pytest.mark.parametrize(("pointer", "viewport"), [("mouse", VIEWPORT), ("touch", PHONE_VIEWPORT)])
def test_dragged_region_limits_detection_until_cleared(page, pointer, viewport):
    page.set_viewport_size(viewport)
    upload_file(page, ASTRONAUT_JPEG)
    expect(page.locator("#image")).to_be_visible()
    drag_region(page, (0.75, 0.75), (-0.03, 0.125), pointer)
    assert read_shown_region(page) == pytest.approx([0, 64, 384, 384], abs=2)
    assert json.loads(page.inner_text("#json"))["detections"][0]["box"]["y2"] <= 386
    drag_region(page, (0.5, 0.5), (0.51, 0.51), pointer)  # too small to replace the region
    expect(page.locator("#region")).to_be_visible()
    page.get_by_text("Clear region").click()
    expect(page.locator("#curl")).not_to_contain_text("roi=")
    expect(page.locator("#region")).to_be_hidden()


def test_model_selector_is_shown_for_several_models_and_replaces_classes(page, server):
    expect(page.get_by_label("Model")).to_be_hidden()
    model = server.http.get("/v1/model").json()
    models = [model, model | {"name": "resnet18", "classes": ["cat"]}]  # a name that it accepts
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.reload()
    upload_file(page, CAT_JPEG)
    page.get_by_label("aeroplane").check()
    expect(page.locator("#count")).to_have_text("0 objects")
    page.get_by_label("Model").select_option("resnet18")
    expect(page.locator("#classes label")).to_have_text("cat")
    expect(page.locator("#detections li").first).to_contain_text("cat")
    expect(page.locator("#curl")).to_contain_text("confidence=0.25&model=resnet18'")


def test_pasted_image_is_detected(page):
    page.evaluate(
        """text => {
          const clipboardData = new DataTransfer();
          clipboardData.items.add(new File([Uint8Array.fromBase64(text)], "cat.jpg"));
          document.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
        }""",
        base64.b64encode(CAT_JPEG).decode(),
    )
    expect(page.locator("#detections li").first).to_contain_text("cat")


def test_page_is_operable_by_keyboard(page):
    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    expect(page.get_by_label("aeroplane")).to_be_attached()
    press_keys(*["Tab"] * 5, "Enter")  # past two links and two buttons, to the sample
    expect(page.locator("#detections li").first).to_contain_text("person")
    press_keys("Tab", "ArrowRight", "Tab", "ArrowRight", "Tab", "Space")
    expect(page.locator("#curl")).to_contain_text("confidence=0.3&classes=aeroplane&tiles=2")
    expect(page.locator("#count")).to_have_text("0 objects")


def test_invalid_file_gets_message_without_api_advice(page):
    for data, expected_message in [
        (b"some text", "JPEG"),
        (CAT_JPEG[:9000], "truncated"),
        (b'{"name": 1}', "JPEG"),
    ]:
        upload_file(page, data)
        expect(page.get_by_role("alert")).to_contain_text(expected_message)
        assert "curl" not in page.inner_text("#error")


def test_oversized_file_gets_size_error(page, tmp_path):
    with (tmp_path / "video.mp4").open("wb") as file:
        file.truncate(65 << 20)  # --max-upload defaults to 64 MiB
    page.set_input_files("#file", file.name)
    expect(page.get_by_role("alert")).to_contain_text("over the limit")


def test_directory_or_moved_file_is_reported_as_unreadable(page, tmp_path):
    drop_path(page, tmp_path)
    expect(page.get_by_role("alert")).to_contain_text(f"{tmp_path.name} cannot be read")
    path = tmp_path / "cat.jpg"
    path.write_bytes(CAT_JPEG)
    drop_path(page, path)
    expect(page.locator("#detections li").first).to_contain_text("cat")
    expect(page.get_by_role("alert")).to_be_hidden()
    path.rename(tmp_path / "moved.jpg")
    page.fill("#confidence", "0.3")
    expect(page.get_by_role("alert")).to_contain_text("cat.jpg cannot be read")


def test_page_prompts_for_api_key_until_it_is_correct(blank_page, authenticated_server):
    page = blank_page
    page.goto(authenticated_server.url)
    upload_file(page, make_control_image())
    for expected_message, next_key in [
        ("This server needs an API key.", "ключ"),
        ("An API key can contain only ASCII characters.", "wrong"),
        ("The API key is wrong.", API_KEY),
    ]:
        expect(page.get_by_role("alert")).to_have_text(expected_message)
        page.get_by_label("API key").fill(next_key)
        page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("1 object")
    expect(page.get_by_label("API key")).to_be_hidden()
    assert API_KEY not in page.inner_text("body")


def test_preview_route_requires_api_key(authenticated_server):
    assert authenticated_server.http.post("/preview", content=CAT_JPEG).status_code == 401


def test_unreachable_server_gives_error_and_retry(page):
    page.context.set_offline(True)
    page.click("#sample")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    page.get_by_text("Try again").click()
    expect(page.locator("#detections li").first).to_contain_text("person")


def test_model_request_is_retried_and_class_names_are_text(blank_page, server):
    page = blank_page
    page.route("**/v1/models", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("HTTP 502")
    model = server.http.get("/v1/model").json() | {"classes": ["<b>bold</b>"]}
    page.route("**/v1/models", lambda route: route.fulfill(json=[model]))
    page.get_by_text("Try again").click()
    expect(page.locator("#classes label")).to_have_text("<b>bold</b>")


def test_slow_request_shows_busy_indicator_and_is_replaced(page):
    pending_routes = []
    page.route("**/v1/detect?*", lambda route: pending_routes.append(route))
    with page.expect_request("**/v1/detect?*") as slow_request:
        upload_file(page, ASTRONAUT_JPEG)
    expect(page.locator("#busy")).to_be_visible()
    page.route("**/v1/detect?*", lambda route: route.continue_())
    upload_file(page, CAT_JPEG)
    expect(page.locator("#detections li").first).to_contain_text("cat")
    expect(page.locator("#busy")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert slow_request.value.failure == "net::ERR_ABORTED"


def test_confidence_label_follows_slider_after_history_navigation(page, server):
    page.fill("#confidence", "0.8")
    page.goto(f"{server.url}/healthz")
    page.go_back()
    expect(page.locator("#confidence")).to_have_value("0.8")
    expect(page.locator("#confidence-value")).to_have_text("80% or more")


def test_long_detection_list_shows_scrollbar_and_partial_row(page, server):
    result = detect(server, confidence=0, max_detections=20)
    page.route("**/v1/detect?*", lambda route: route.fulfill(json=result))
    upload_file(page, CAT_JPEG)
    expect(page.locator("#count")).to_have_text("20 objects")
    scrollbar_width, visible_row_count = page.locator("#detections").evaluate(
        """list => [
          list.offsetWidth - list.clientWidth,
          list.clientHeight / list.firstChild.getBoundingClientRect().height,
        ]"""
    )
    assert scrollbar_width > 0
    assert visible_row_count % 1 == pytest.approx(0.5, abs=0.1)


def test_camera_keeps_one_request_in_flight_and_stops_after_double_click(page):
    page.evaluate(RECORD_TRACKS_SCRIPT)
    page.dblclick("#camera")
    get_requests = (
        "performance.getEntriesByName(new URL('v1/detect?confidence=0.25', location).href)"
    )
    page.wait_for_function(f"() => {get_requests}.length >= 3")
    expect(page.locator("#timing")).to_contain_text("fps")
    expect(page.locator("#video")).to_be_visible()
    page.get_by_text("Stop camera").click()
    assert page.evaluate("tracks.map(track => track.readyState)") == ["ended"]
    times = page.evaluate(f"{get_requests}.flatMap(entry => [entry.startTime, entry.responseEnd])")
    assert times == sorted(times)


def test_camera_uses_tiles_and_region_and_next_source_clears_region(page):
    page.click("#camera")
    expect(page.locator("#video")).to_be_visible()
    page.fill("#tiles", "2")
    drag_region(page, (0.25, 0.25), (0.75, 0.75))
    assert read_shown_region(page) == pytest.approx([320, 180, 960, 540], abs=4)  # of 1280 x 720
    expect(page.locator("#curl")).to_contain_text("tiles=2")
    upload_file(page, CAT_JPEG)
    expect(page.locator("#curl")).to_contain_text("image.jpg")
    assert "roi=" not in page.inner_text("#curl")


def test_camera_track_ends_if_stopped_during_permission_prompt(page):
    page.evaluate(RECORD_TRACKS_SCRIPT)
    page.evaluate("window.permissionPrompt = Promise.withResolvers()")
    page.click("#camera")
    page.wait_for_function("() => tracks.length === 1")
    page.get_by_text("Stop camera").click()
    page.evaluate("permissionPrompt.resolve()")
    page.wait_for_function("() => tracks[0].readyState === 'ended'")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_camera_stops_with_message_when_track_ends(page):
    page.click("#camera")
    expect(page.locator("#video")).to_be_visible()
    page.locator("#video").evaluate("video => video.srcObject.getTracks()[0].stop()")
    expect(page.get_by_role("alert")).to_contain_text("The camera stopped")
    expect(page.locator("#camera")).to_have_text("Start camera")
    expect(page.locator("#video")).to_be_hidden()


def test_page_fits_narrow_viewport_and_follows_color_scheme(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    upload_file(page, CAT_JPEG, "a-very-long-name" * 9)
    expect(page.locator("#json")).to_be_visible()
    overflow = page.locator("html").evaluate("root => root.scrollWidth - root.clientWidth")
    assert overflow == 0
    for scheme, color in [("dark", "rgb(15, 17, 23)"), ("light", "rgb(245, 246, 249)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", color)


def test_docs_prefilled_values_give_default_result_on_every_upload_route(blank_page, server):
    page = blank_page
    page.goto(f"{server.url}/docs")
    file = {"name": "cat.jpg", "mimeType": "image/jpeg", "buffer": CAT_JPEG}

    def execute_operation(operation, path):
        with page.expect_response(re.compile(re.escape(server.url + path))) as response:
            operation.locator(".execute").dispatch_event("click")
        assert response.value.status == 200, response.value.text()
        return response.value

    for path, path_item in server.http.get("/openapi.json").json()["paths"].items():
        # /v1/annotate has the same request schema as /v1/detect.
        if "requestBody" not in path_item.get("post", {}) or path == "/v1/annotate":
            continue
        operation = page.locator(f'.opblock-post:has([data-path="{path}"])')
        operation.locator(".opblock-summary-control").dispatch_event("click")
        operation.locator(".try-out__btn").dispatch_event("click")
        if "{model}" in path:
            model_input = operation.locator("[data-param-name=model] input")
            model_input.fill("resnet18")
            model_input.blur()  # Swagger UI debounces typing, and commits the value on blur
        url_path = path.format(model="resnet18")
        media_types = path_item["post"]["requestBody"]["content"]
        if "application/json" in media_types:
            media_type_select = operation.get_by_label("Request content type")
            media_type_select.select_option("application/json")
            expect(operation.locator("textarea")).to_contain_text("iVBOR")  # a PNG in base64
            body = execute_operation(operation, url_path).request.post_data_json
            assert body.get("parameters") in (None, {"threshold": 0.25})
            media_type_select.select_option(next(iter(media_types)))
        operation.locator("input[type=file]").set_input_files(file)
        expected = server.http.post(url_path, files={"image": ("cat.jpg", CAT_JPEG)})
        assert execute_operation(operation, url_path).json() == expected.json(), path
        operation.locator(".opblock-summary-control").dispatch_event("click")
