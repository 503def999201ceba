import numpy as np
import onnx
import pytest

from model import checkpoint
from model.conversion.onnx_import import read_onnx
from model.engines.eager import EagerEngine
from service.cli.main import main
from tests.support import onnx_files
from tests.support.engines import make_distinct_images
from tests.support.http import detect
from tests.support.servers import run_yolod


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    paths = onnx_files.write_model(directory, onnx_files.build_model("end-to-end"))
    checkpoint.save(read_onnx("test", *paths), directory / "test")
    return directory / "test"


def test_import_needs_only_out_and_prints_license(capsys, tmp_path, model_path):
    main(["import", str(model_path.with_name("model.onnx")), "--out", str(tmp_path / "test")])
    assert f"License: {onnx_files.LICENSE}\n" in capsys.readouterr().err
    actual, expected = checkpoint.load(tmp_path / "test"), checkpoint.load(model_path)
    assert actual.compute_sha256() == expected.compute_sha256()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a.cfg"], "requires its .weights file"),
        (["a.cfg", "a.weights"], "requires --names"),
        (["a.cfg", "a.weights", "--names", "a", "--size", 64], "only to ONNX"),
        (["a.pt"], "export it to ONNX first"),
        (["missing.onnx"], "No such file"),
    ],
)
def test_import_refuses_arguments(run_cli, tmp_path, arguments, expected_message):
    assert expected_message in run_cli("import", *arguments, "--out", tmp_path / "out")[0]


def test_loading_onnx_file_gives_import_command(run_cli, model_path):
    path = model_path.with_name("model.onnx")
    error, _ = run_cli("detect", "--model", path, "model/sample.jpg")
    assert error.endswith(f"yolod import {path} --out {path.with_suffix('.safetensors')}")


def test_server_shows_license_and_applies_no_nms_to_end_to_end_model(model_path):
    with run_yolod("--model", model_path) as server:
        info = server.http.get("/v1/model").json()
        assert (info["license"], info["engine"]) == (onnx_files.LICENSE, "openvino")
        assert detect(server, iou=0.1)["detections"] == detect(server, iou=1)["detections"]
        tiled = [detect(server, tiles=2, iou=iou)["detections"] for iou in (0.1, 1)]
        assert tiled[0] != tiled[1]


def test_train_refuses_imported_model(run_cli, tmp_path, model_path):
    error, _ = run_cli("train", tmp_path, "--start", model_path, "--out", tmp_path / "out")
    assert "imported from ONNX and cannot be trained" in error


def test_export_writes_imported_model(run_cli, tmp_path, model_path):
    assert run_cli("export", "--model", model_path, "--out", tmp_path / "out.onnx")[0] is None
    model = checkpoint.load(model_path)
    images = make_distinct_images(model, model.config.shapes[0], 3)
    actual = onnx_files.run_model(onnx.load(tmp_path / "out.onnx"), np.stack(images))
    np.testing.assert_allclose(actual, EagerEngine(model).run(images), atol=1e-3)
