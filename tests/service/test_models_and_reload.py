"""Several models in one server, and SIGHUP, against real processes."""

import signal
import threading

import pytest
from codeprojectai.core import CodeProjectAIException, CodeProjectAIObject

from model import checkpoint
from service.settings import DetectSettings, ModelSource, ServeSettings
from tests.support.fake_engine import FAKE_ENGINE_COMMAND, FREED_MESSAGE, make_control_image
from tests.support.http import detect
from tests.support.images import CAT_JPEG
from tests.support.servers import run_yolod, wait_until

SINGLE_IMAGE_ROUTES = ["/v1/detect", "/v1/vision/detection", "/hf/object-detection"]


@pytest.fixture(scope="module", params=[1, 2], ids=["in-process", "IPC"])
def setup(request, tmp_path_factory):
    """A server with the fake models `birds` and `named`, and the directory of its files."""
    directory = tmp_path_factory.mktemp("models")
    for name, text in {"birds": "sparrow", "fish": "trout", "key": "first-key"}.items():
        (directory / name).write_text(text)
    flags = ["--model", directory / "birds", "--model", f"named={directory / 'fish'}"]
    flags += ["--workers", request.param, "--api-key-file", directory / "key"]
    with run_yolod(*flags, program=FAKE_ENGINE_COMMAND) as server:
        server.http.headers["X-API-Key"] = "first-key"
        server.worker_count = request.param
        yield server, directory


def post_form(server, route, **params):
    return server.http.post(route, files={"image": make_control_image()}, params=params)


def test_model_values_are_split_unless_they_name_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1,best").touch()
    monkeypatch.setenv("YOLOD_MODEL", "resnet50, pets=/models/a=b.safetensors")
    assert ServeSettings().model == [("resnet50", None), ("/models/a=b.safetensors", "pets")]
    assert DetectSettings(sources=[]).model_source == ModelSource("resnet50")
    assert ServeSettings(model=["lr=0.1,best"]).model == [ModelSource("lr=0.1,best")]


def test_models_are_listed_with_the_default_first(setup):
    server, _ = setup
    models = server.http.get("/v1/models").json()
    assert [model["name"] for model in models] == ["birds", "named"]
    assert models[0] == server.http.get("/v1/model").json()
    expected = {"success": True, "models": ["birds", "named"]}
    assert server.http.post("/v1/vision/custom/list").json() == expected
    assert server.http.get("/v1/status/ping").json() == {"success": True}


@pytest.mark.parametrize("route", [*SINGLE_IMAGE_ROUTES, "/v1/detect/batch"])
def test_model_option_selects_the_model_and_labels_its_metrics(setup, route):
    server, _ = setup
    batch_count = server.get_metric("yolod_batch_size_count", model="named")
    assert "sparrow" in post_form(server, route).text
    assert all("trout" in post_form(server, route, model=name).text for name in ("named", "fish"))
    assert server.get_metric("yolod_batch_size_count", model="named") == batch_count + 2
    assert server.get_metric("yolod_requests_total", model="named", route=route) == 2
    response = post_form(server, route, model="absent")
    assert (response.status_code, "birds, named" in response.text) == (404, True)


def test_codeproject_client_detects_with_a_custom_model(server):
    def detect_with(name):
        return CodeProjectAIObject("127.0.0.1", server.port, custom_model=name).detect(CAT_JPEG)

    assert detect_with("resnet18") == detect_with(None)
    assert detect_with("yolov1-resnet18-voc")[0]["label"] == "cat"
    with pytest.raises(CodeProjectAIException, match="404"):
        detect_with("absent")


def test_reload_under_load_fails_no_request_and_mixes_no_versions(setup, executor):
    server, directory = setup
    stop, files = threading.Event(), [("image", make_control_image(delay=0.02))] * 3

    def collect_labels():
        labels = set()
        for _ in range(2000):
            response = server.http.post("/v1/detect/batch", files=files).raise_for_status()
            results = [entry["result"] for entry in response.json()["results"]]
            (label,) = {result["detections"][0]["label"] for result in results}
            labels.add(label)
            if stop.is_set() and label == "heron":
                return labels

    futures = [executor.submit(collect_labels) for _ in range(4)]
    for label in ("robin", "heron"):
        (directory / "birds").write_text(label)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda label=label: server.get_metric("yolod_detections_total", label=label), 30)
    stop.set()
    assert set().union(*(future.result() for future in futures)) >= {"robin", "heron"}
    assert server.get_metric("yolod_model_info", model="birds") == server.worker_count
    reloads = [entry["model"] for entry in server.read_log() if entry["message"] == "reloaded"]
    assert reloads == ["birds", "birds"]


def test_bad_files_keep_the_old_model_and_key_until_they_are_fixed(setup):
    server, directory = setup

    def reload(model_bytes, key, failure_count):
        (directory / "fish").write_bytes(model_bytes)
        (directory / "key").write_text(key)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.get_metric("yolod_reload_failed") == failure_count, 30)

    reload(b"\xff", " ", failure_count=2)
    assert "trout" in post_form(server, "/v1/detect", model="named").text
    wait_until(lambda: server.log_path.read_text().count("reload failed") >= 2, 10)
    reload(b"carp", "second-key", failure_count=0)
    assert post_form(server, "/v1/detect").status_code == 401
    server.http.headers["X-API-Key"] = "second-key"
    assert wait_until(lambda: "carp" in post_form(server, "/v1/detect", model="named").text, 10)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_replaced_model_is_freed(tmp_path, worker_count):
    (path := tmp_path / "model").write_text("old")
    flags = "--model", path, "--timeout", 0.5, "--workers", worker_count
    with run_yolod(*flags, program=FAKE_ENGINE_COMMAND) as server:
        wait_until(lambda: "old" in post_form(server, "/v1/detect").text, 10)
        path.write_text("new")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: f"{FREED_MESSAGE} old" in server.log_path.read_text(), 20)
        assert wait_until(lambda: "new" in post_form(server, "/v1/detect").text, 10)


def test_reload_of_a_real_model_changes_its_results(resnet18_checkpoint, tmp_path):
    model, path = resnet18_checkpoint.with_shapes([(160, 96)]), tmp_path / "pets.safetensors"
    checkpoint.save(model, path)
    flags = "--model", path, "--engine", "eager"
    with run_yolod(*flags) as server:
        assert detect(server)["detections"][0]["label"] == "cat"
        classes = tuple(name.upper() for name in model.config.classes)
        config = model.config.model_copy(update={"classes": classes})
        checkpoint.save(checkpoint.Checkpoint(config, model.weights, {}), path)
        server.process.send_signal(signal.SIGHUP)
        assert wait_until(lambda: detect(server)["detections"][0]["label"] == "CAT", 60)
