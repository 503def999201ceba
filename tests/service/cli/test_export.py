import json

import numpy as np
import onnx
import openvino
import pytest

from model import checkpoint
from model.engines.eager import EagerEngine
from tests.support import darknet_files
from tests.support.darknet_files import load_darknet
from tests.support.engines import assert_candidates_close, make_distinct_images


@pytest.mark.parametrize("name", ["resnet18", *darknet_files.NETWORKS])
def test_exported_onnx_matches_torch_at_any_batch_size(run_cli, tmp_path, name):
    source, onnx_path = name, tmp_path / "model.onnx"
    if name in darknet_files.NETWORKS:
        source = tmp_path / "model"
        checkpoint.save(load_darknet(darknet_files.write(tmp_path, name)), source)
    assert run_cli("export", "--model", source, "--out", onnx_path)[0] is None
    assert b"site-packages" not in onnx_path.read_bytes()

    model, graph = checkpoint.load(source), onnx.load(onnx_path)
    onnx.checker.check_model(graph)
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert tuple(json.loads(metadata["yolod"])["classes"]) == model.config.classes

    compiled = openvino.Core().compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    images = make_distinct_images(model, model.config.shapes[0], 3)
    expected = EagerEngine(model).run(images)
    for batch_size in (1, 3):
        actual = compiled({"pixels": np.stack(images[:batch_size])})["candidates"]
        assert_candidates_close(actual, expected[:batch_size], scores=1e-3, pixels=0.01)


def test_export_rejects_shape_that_model_lacks(run_cli, tmp_path):
    error, _ = run_cli("export", "--shape", "7x7", "--out", tmp_path / "model.onnx")
    assert "--shape must be one of " in error
    assert "got '7x7'" in error
