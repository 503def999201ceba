"""A client made by openapi-python-client, against real servers."""

import importlib
import io
import json
import time

import pytest
from PIL import Image

from tests.support.fake_engine import FAKE_ENGINE_COMMAND, make_control_image
from tests.support.http import detect, start_blocking_request
from tests.support.images import CAT_JPEG
from tests.support.servers import run_yolod

# Each operation that runs a model: its module, its form (or None for raw bytes) and its error.
OPERATIONS = {
    "detect": ("detection.detect_v1_detect_post", None, "Problem"),
    "annotate": ("detection.annotate_v1_annotate_post", None, "Problem"),
    "batch": (
        "detection.detect_batch_v1_detect_batch_post",
        lambda models, file: models.DetectBatchV1DetectBatchPostBody([file]),
        "Problem",
    ),
    "deepstack": (
        "other_protocols.deepstack_v1_vision_detection_post",
        lambda models, file: models.DeepstackV1VisionDetectionPostBody(file),
        "Failure",
    ),
    "custom": (
        "other_protocols.detect_custom_v1_vision_custom_model_post",
        lambda models, file: models.DetectCustomV1VisionCustomModelPostBody(file),
        "Failure",
    ),
    "huggingface": (
        "other_protocols.hugging_face_hf_object_detection_post",
        None,
        "InferenceFailure",
    ),
}
RELEASED_OPERATION_IDS = {
    "alive_healthz_get",
    "annotate_v1_annotate_post",
    "deepstack_v1_vision_detection_post",
    "detect_batch_v1_detect_batch_post",
    "detect_v1_detect_post",
    "hugging_face_hf_object_detection_post",
    "model_v1_model_get",
    "prometheus_metrics_get",
    "ready_readyz_get",
}
RELEASED_SCHEMA_NAMES = {
    *("BatchEntry", "BatchResult", "Box", "Corners", "Detection", "FoundObject", "Health"),
    *("ModelInfo", "Prediction", "Predictions", "Problem", "Result", "Shape"),
}


@pytest.fixture(scope="module")
def call_operation(generated_client_directory):
    """Send `image`, which is bytes or an iterator of them, to one of `OPERATIONS`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(generated_client_directory)
        package = importlib.import_module("yolod_client")

    def call(server, name, image, **options):
        module_name, build_form, _ = OPERATIONS[name]
        operation = importlib.import_module(f"yolod_client.api.{module_name}")
        body = package.types.File(io.BytesIO(image) if isinstance(image, bytes) else image)
        if name == "custom":
            options.setdefault("model", server.http.get("/v1/model").json()["name"])
        client = package.Client(
            server.url, raise_on_unexpected_status=True, httpx_args={"trust_env": False}
        )
        with client:
            body = build_form(package.models, body) if build_form else body
            return operation.sync_detailed(client=client, body=body, **options)

    return call


@pytest.fixture(scope="module")
def limited_server():
    flags = "--timeout", 1, "--max-upload", "1MiB", "--max-queue", 1
    with run_yolod(*flags, program=FAKE_ENGINE_COMMAND) as server:
        yield server


def assert_error_is_parsed(response, name, expected_status):
    assert response.status_code == expected_status
    assert type(response.parsed).__name__ == OPERATIONS[name][2]
    assert response.parsed.to_dict() == json.loads(response.content)


def test_schema_keeps_released_names_and_references_every_error(server):
    schema = server.http.get("/openapi.json").json()
    operations = [operation for item in schema["paths"].values() for operation in item.values()]
    assert {operation["operationId"] for operation in operations} >= RELEASED_OPERATION_IDS
    assert schema["components"]["schemas"].keys() >= RELEASED_SCHEMA_NAMES
    for operation in operations:
        responses = operation["responses"]
        assert "500" in responses
        for status in responses.keys() - {"200"}:
            (media_type,) = responses[status]["content"].values()
            assert media_type["schema"].keys() == {"$ref"}


def test_client_parses_the_result_of_every_operation(call_operation, server):
    results = {name: call_operation(server, name, CAT_JPEG).parsed for name in OPERATIONS}
    assert results["detect"].to_dict() == detect(server)
    assert results["batch"].results[0].result == results["detect"]
    assert Image.open(results["annotate"].payload).size == Image.open(io.BytesIO(CAT_JPEG)).size
    assert results["custom"] == results["deepstack"]
    assert results["deepstack"].predictions[0].label == results["huggingface"][0].label == "cat"


@pytest.mark.parametrize("name", OPERATIONS)
def test_client_parses_request_errors(call_operation, limited_server, authenticated_server, name):
    assert_error_is_parsed(call_operation(authenticated_server, name, CAT_JPEG), name, 401)
    assert_error_is_parsed(call_operation(limited_server, name, CAT_JPEG, model="x"), name, 404)
    assert_error_is_parsed(call_operation(limited_server, name, bytes(1 << 20) + b"1"), name, 413)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "batch"])
def test_client_parses_image_errors(call_operation, limited_server, name):
    for status, image in {
        400: CAT_JPEG[:9000],
        415: bytes(99),
        500: make_control_image("fail once"),
    }.items():
        assert_error_is_parsed(call_operation(limited_server, name, image), name, status)


def test_client_parses_option_error(call_operation, server):
    response = call_operation(server, "detect", CAT_JPEG, classes=["unicorn"])
    assert_error_is_parsed(response, "detect", 422)


def test_client_parses_timeouts_and_full_queue(call_operation, limited_server, executor):
    def generate_stalled_upload():
        yield CAT_JPEG[:99]
        time.sleep(1.5)

    response = call_operation(limited_server, "detect", generate_stalled_upload())
    assert_error_is_parsed(response, "detect", 408)
    blocking_request = start_blocking_request(limited_server, executor, delay=0.9)
    assert_error_is_parsed(call_operation(limited_server, "detect", b"x"), "detect", 503)
    blocking_request.result()
    response = call_operation(limited_server, "detect", make_control_image(delay=1.2))
    assert_error_is_parsed(response, "detect", 504)
