"""The real service with its bundled model, over HTTP."""

import base64
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from model.processing.boxes import box_iou
from model.processing.drawing import get_class_color
from service.api.body import SMALL_BODY_BYTES
from tests.support.http import assert_detections_close, detect, get_box_array
from tests.support.images import (
    ASTRONAUT,
    ASTRONAUT_JPEG,
    CAT,
    CAT_JPEG,
    LABELED_IMAGES,
    encode_image,
)
from tests.support.programs import find_executable
from tests.support.servers import wait_until

CAT_BASE64 = base64.b64encode(CAT_JPEG).decode()
FORM_TYPE = {"Content-Type": "application/x-www-form-urlencoded"}
JSON_TYPE = {"Content-Type": "application/json"}


@pytest.mark.parametrize(("image", "objects"), LABELED_IMAGES, ids=["person", "cat"])
def test_detect_finds_the_labeled_object(server, image, objects):
    (label, *box), result = objects[0], detect(server, image)
    best = result["detections"][0]
    assert (result["width"], result["height"]) == Image.open(io.BytesIO(image)).size
    assert best["label"] == label
    assert box_iou(get_box_array(best), np.float32([box])) > 0.6
    assert list(best["class_scores"].items())[:1] == [(label, best["score"])]
    assert len(best["class_scores"]) == 3


def test_large_body_is_read_with_or_without_content_length(server):
    compressed, large = encode_image(CAT, "PNG"), encode_image(CAT, "PNG", compress_level=0)
    assert len(large) > SMALL_BODY_BYTES
    chunks = (large[start : start + 50_000] for start in range(0, len(large), 50_000))
    assert detect(server, large) == detect(server, chunks) == detect(server, compressed)


def test_detect_applies_exif_orientation_to_a_large_jpeg(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = encode_image(CAT.resize((451 * 9, 300 * 9)).rotate(90, expand=True), exif=exif)
    result, small = detect(server, large), detect(server)
    assert (result["width"], result["height"]) == (4059, 2700)
    assert (
        box_iou(get_box_array(result["detections"][0]) / 9, get_box_array(small["detections"][0]))
        > 0.9
    )


@pytest.mark.parametrize(
    "request_kwargs",
    [
        {"content": CAT_JPEG, "headers": FORM_TYPE},
        {"content": CAT_JPEG, "headers": JSON_TYPE},
        {"content": [CAT_JPEG[:999], CAT_JPEG[999:]]},
        {"content": CAT_JPEG, "headers": {"Connection": "Upgrade", "Upgrade": "h2c"}},
        {"files": {"image": ("cat.jpg", CAT_JPEG)}},
        {"files": {"any name": ('ça;t".png', CAT_JPEG, "text/plain")}, "data": {"note": "hello"}},
        {"files": {"file": (None, CAT_JPEG + bytes(2 << 20))}},
        {"files": {"image": (None, CAT_BASE64 + "\n" * (2 << 20))}},
        {"json": {"image": CAT_BASE64}},
        {"json": {"image": f"data:image/jpeg;base64,{CAT_BASE64}"}},
        {"json": {"image": base64.encodebytes(CAT_JPEG).decode().replace("\n", "\r\n")}},
        {"json": {"image": base64.urlsafe_b64encode(CAT_JPEG).decode().rstrip("=")}},
        {"content": f'\ufeff {{"image": "{CAT_BASE64}"}}', "headers": FORM_TYPE},
    ],
)
def test_every_request_encoding_gives_the_same_result(server, request_kwargs):
    assert server.http.post("/v1/detect", **request_kwargs).json() == detect(server)


@pytest.mark.parametrize(
    ("request_kwargs", "status", "expected_message"),
    [
        ({}, 400, "empty"),
        ({"content": CAT_JPEG[:9000]}, 400, "truncated"),
        ({"content": b"%PDF-1.7"}, 415, "JPEG, PNG"),
        ({"content": b"\xff\xfe\0secret", "headers": JSON_TYPE}, 415, "not an image"),
        ({"content": b'{"image": "\xff secret'}, 400, "not valid JSON"),
        ({"json": {"image": "cat.jpg"}}, 400, "not base64"),
        ({"json": {"image": "https://example.com/secret.jpg"}}, 400, "fetches no URL"),
        ({"json": {"image": 3}}, 422, "image"),
        ({"json": {"image": CAT_BASE64, "confidence": 0.5}}, 422, "confidence"),
        ({"files": {"image": CAT_JPEG}, "data": {"confidence": "0.5"}}, 422, "query string"),
        ({"files": {"a": CAT_JPEG, "b": CAT_JPEG}}, 422, "/v1/detect/batch"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        (
            {
                "content": b"--b\r\n\r\nsecret",
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
            },
            400,
            "multipart",
        ),
        ({"content": CAT_JPEG, "params": {"confidence": 2}}, 422, "confidence"),
        ({"content": CAT_JPEG, "params": {"iou": "nan"}}, 422, "iou"),
        ({"content": CAT_JPEG, "params": {"conf": 0.5}}, 422, "conf: there is no such option"),
        (
            {"content": CAT_JPEG, "params": {"classes": "cat,unicorn"}},
            422,
            "'unicorn' is not one of",
        ),
    ],
)
def test_bad_request_gets_its_status_and_cause(server, request_kwargs, status, expected_message):
    response = server.http.post("/v1/detect", **request_kwargs)
    assert (response.status_code, response.json()["status"]) == (status, status)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert expected_message in response.json()["detail"]
    assert "secret" not in response.text


@pytest.mark.parametrize(
    "flags",
    ["-d @cat.jpg", "-d @cat.png", "--data-binary cat.jpg", "-F image=cat.jpg", "-F file=cat.jpg"],
)
def test_curl_mistake_gets_the_correct_command(server, tmp_path, flags):
    for name in ("cat.jpg", "cat.png"):
        CAT.save(tmp_path / name)
    command = [find_executable("curl"), "-s", *flags.split(), f"{server.url}/v1/detect"]
    response = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert '"status":4' in response
    assert "curl --data-binary @image.jpg" in response


def test_query_options_filter_and_limit_detections(server):
    everything = detect(server, confidence=0, max_detections=1000, top_k=10**30)["detections"]
    scores = [item["score"] for item in everything]
    assert len(scores) == 1000
    assert scores == sorted(scores, reverse=True)
    assert {len(item["class_scores"]) for item in everything} == {20}
    assert all(0 <= d["box"]["x1"] <= d["box"]["x2"] <= 451 for d in everything)
    loose, strict = (detect(server, iou=iou)["detections"] for iou in (1, 0.5))
    assert len(loose) > len(strict)
    for classes in ("bus,sofa", ["bus", "sofa"]):  # the filter comes before the cap
        filtered = detect(server, confidence=0, classes=classes, max_detections=2, top_k=20)
        assert (
            filtered["detections"] == [d for d in everything if d["label"] in ("bus", "sofa")][:2]
        )


def test_result_is_independent_of_other_images_in_its_batch(server, batching_server, executor):
    mirrored = encode_image(CAT.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    cases = [(CAT_JPEG, {}), (mirrored, {"confidence": 0.05}), (CAT_JPEG, {"classes": "bus"})]
    expected = [detect(server, image, **options) for image, options in cases]

    def post_and_check(index):
        assert batching_server.http.post("/v1/detect", content=CAT_JPEG[:9000]).status_code == 400
        image, options = cases[index % 3]
        assert_detections_close(detect(batching_server, image, **options), expected[index % 3])

    def count_shared_batches():
        list(executor.map(post_and_check, range(24)))
        single_image_count = batching_server.get_metric("yolod_batch_size_bucket", le="1.0")
        return batching_server.get_metric("yolod_batch_size_count") - single_image_count

    assert wait_until(count_shared_batches, 30)


def test_batch_keeps_order_and_isolates_a_bad_file(server):
    files = [("f", ("<b>.jpg", ASTRONAUT_JPEG)), ("f", ("x", b"text")), ("g", (None, CAT_JPEG))]
    first, bad, last = server.http.post("/v1/detect/batch", files=files).json()["results"]
    assert [entry["filename"] for entry in (first, bad, last)] == ["<b>.jpg", "x", None]
    assert_detections_close(first["result"], detect(server, ASTRONAUT_JPEG))
    assert_detections_close(last["result"], detect(server))
    assert bad["error"]["status"] == 415
    assert server.http.post("/v1/detect/batch", files=[("f", b"x")] * 65).status_code == 413
    assert server.http.post("/v1/detect/batch", content=CAT_JPEG).status_code == 415


@pytest.mark.parametrize(
    ("side", "expected_side", "label_height"), [(128, 128, 11), (3000, 3000, 90), (5000, 4096, 120)]
)
def test_annotate_draws_legible_labels_in_the_class_color(
    server, side, expected_side, label_height
):
    image = encode_image(ASTRONAUT.resize((side, side)))
    response = server.http.post(
        "/v1/annotate", content=image, params={"classes": "person", "max_detections": 1}
    )
    image = Image.open(io.BytesIO(response.content))
    assert (response.headers["Content-Type"], image.size) == (
        "image/jpeg",
        (expected_side, expected_side),
    )
    colored = (np.abs(np.asarray(image, np.int16) - np.int16(get_class_color(14))) < 40).all(2)
    # Rows of the label have more of the color than the two sides of the box give.
    assert (colored.sum(1) > expected_side / 30).sum() >= label_height


def test_model_info_and_probes_describe_the_running_engine(server, resnet18_checkpoint):
    info = server.http.get("/v1/model").json()
    assert (info["engine"], info["precision"]) in [("openvino", "int8"), ("cuda", "float16")]
    assert (info["sha256"], info["classes"][7]) == (resnet18_checkpoint.compute_sha256(), "cat")
    assert {"width": 320, "height": 240} in info["input_shapes"]
    ready = next(entry for entry in server.read_log() if entry["message"] == "ready")
    assert all(ready[key] == info[key] for key in ("device", "engine", "precision"))
    for path in ("/healthz", "/readyz"):
        assert server.http.get(path).json() == {"status": "ok"}
        assert server.http.head(path).status_code == 200


def test_metrics_count_every_response_under_its_route(server):
    samples = [
        ("yolod_requests_total", {"route": "/v1/detect", "code": "200"}),
        ("yolod_requests_total", {"route": "/v1/detect", "code": "415"}),
        ("yolod_requests_total", {"route": "other", "code": "404"}),
        ("yolod_request_duration_seconds_count", {"route": "other"}),
        ("yolod_stage_duration_seconds_count", {"stage": "inference"}),
        ("yolod_batch_size_sum", {}),
        ("yolod_detections_total", {"label": "cat"}),
    ]
    before = [server.get_metric(name, **labels) for name, labels in samples]
    detect(server, max_detections=1)
    server.http.post("/v1/detect", content=b"text")
    assert server.http.get("/no/such/path").json()["status"] == 404
    assert [server.get_metric(name, **labels) - 1 for name, labels in samples] == before
    assert server.get_metric("yolod_queue_depth") == 0
    assert "/no/such" not in server.http.get("/metrics").text


def test_response_has_request_id_and_server_timing(server):
    response = server.http.post("/v1/detect", content=CAT_JPEG, headers={"X-Request-ID": 'a"b'})
    assert response.headers["X-Request-ID"] == 'a"b'
    wait_until(lambda: server.read_log()[-1].get("request_id") == 'a"b', 10)
    stages = [part.split(";dur=")[0] for part in response.headers["Server-Timing"].split(", ")]
    assert stages == ["upload", "decode", "queue", "inference", "nms", "total"]
    generated_id = server.http.get("/healthz", headers={"X-Request-ID": "x" * 999}).headers[
        "X-Request-ID"
    ]
    assert len(generated_id) == 16


def test_cors_is_off_by_default(server):
    response = server.http.get("/v1/model", headers={"Origin": "https://app.example"})
    assert "Access-Control-Allow-Origin" not in response.headers


def test_responses_conform_to_the_openapi_schema(server, tmp_path):
    conformance = (
        f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")
    )
    checks = ",".join(["not_a_server_error", *conformance])
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", checks, "--max-examples", "10", "--seed", "1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert server.get_metric("yolod_requests_total", code="500") == 0
