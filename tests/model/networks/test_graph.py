import json

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.utils._python_dispatch import TorchDispatchMode

from model.config import ModelConfig
from model.conversion.onnx_import import read_onnx
from model.engines.cuda import CudaEngine, build_inference_module
from model.engines.eager import EagerEngine
from model.errors import YolodError
from model.networks import build_network
from tests.support import onnx_files
from tests.support.engines import CPU_KERNELS, FakeGraphStream, make_distinct_images

SHAPE = onnx_files.WIDTH, onnx_files.HEIGHT


@pytest.fixture(scope="module", params=onnx_files.FAMILIES)
def model(request, tmp_path_factory):
    source = onnx_files.build_model(request.param)
    return read_onnx("test", *onnx_files.write_model(tmp_path_factory.mktemp("onnx"), source))


class TensorRecorder(TorchDispatchMode):
    """Records the tensor arguments of every operator."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.tensors += [argument for argument in args if isinstance(argument, torch.Tensor)]
        return function(*args, **kwargs or {})


def test_cuda_engine_matches_eager_in_float16(model):
    images = make_distinct_images(model, SHAPE, 2)
    engine = CudaEngine(model, "cpu", "float16", 2, FakeGraphStream, CPU_KERNELS)
    actual, expected = engine.run(images), EagerEngine(model).run(images)
    np.testing.assert_allclose(actual[..., 4:], expected[..., 4:], atol=0.01)
    np.testing.assert_allclose(actual[..., :4], expected[..., :4], rtol=0.02, atol=0.5)


def test_forward_uses_no_host_tensor_or_value(model):
    """A meta tensor has no data, so reading one on the host raises an error."""
    module = build_inference_module(model, "meta", "float16")
    pixels = torch.empty((3, *SHAPE[::-1], 3), dtype=torch.uint8, device="meta")
    with TensorRecorder() as recorder:
        assert module(pixels).shape[0] == 3
    assert {tensor.device.type for tensor in recorder.tensors} == {"meta"}


def test_float16_network_decodes_boxes_in_float32(model):
    network = build_inference_module(model, "cpu", "float16").network
    outputs = network(torch.rand(1, 3, *SHAPE[::-1], dtype=torch.float16))
    assert {(output.dtype, output.ndim) for output in outputs} == {(torch.float16, 4)}
    assert torch.equal(network.decode(outputs), model.build_network().decode(outputs))
    float32_outputs = [output.float() for output in outputs]
    assert torch.equal(network.decode(outputs), network.decode(float32_outputs))


def build_config(*nodes):
    spec = {"name": "a", "network": "a", "classes": ["a"], "shapes": [[5, 4]], "graph": nodes}
    return ModelConfig.model_validate_json(json.dumps(spec))


RESHAPE = {"kind": "reshape", "inputs": [0], "shape": [12, 5]}
CONSTANT = {"kind": "constant", "shape": [2, 1, 1]}
LARGE_CONSTANT = {"kind": "constant", "shape": [2**29]}


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ([RESHAPE | {"inputs": [1]}], r"node 1 \(reshape\): inputs \(1,\) must be below 1"),
        ([RESHAPE | {"shape": [7]}], "invalid for input shapes"),
        ([RESHAPE | {"shape": [6, 5]}], "must compute candidates"),
        ([{"kind": "softmax", "inputs": [0], "axis": 5}], "axis is out of range"),
        ([{"kind": "upsample", "inputs": [0], "scale": [9999, 9999]}], "must have 1 to"),
        ([LARGE_CONSTANT, LARGE_CONSTANT, RESHAPE], "weights; the limit is"),
        ([RESHAPE, {"kind": "binary", "function": "add", "inputs": [0, 1]}], "batch axis"),
        ([RESHAPE, CONSTANT, {"kind": "binary", "function": "add", "inputs": [1, 2]}], "batch"),
    ],
)
def test_build_network_refuses_invalid_graph(nodes, expected_message):
    with pytest.raises(YolodError, match=expected_message):
        build_network(build_config(*nodes))


@pytest.mark.parametrize(
    "node",
    [
        {"kind": "einsum", "inputs": [0]},
        {"kind": "unary", "function": "load", "inputs": [0]},
        {"kind": "softmax", "inputs": [0], "axis": 0},
        RESHAPE | {"inputs": [-1]},
    ],
)
def test_config_refuses_malformed_node(node):
    with pytest.raises(ValidationError):
        build_config(node)
