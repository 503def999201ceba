from dataclasses import replace

import pytest

from model.conversion.int8_accuracy import calibrate_if_accurate
from model.conversion.onnx_import import read_onnx
from model.graph_nodes import Conv
from tests.support import onnx_files
from tests.support.images import ASTRONAUT_JPEG, CAT_JPEG


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source = onnx_files.build_model("end-to-end")
    return read_onnx("test", *onnx_files.write_model(tmp_path_factory.mktemp("onnx"), source))


@pytest.fixture
def image_paths(tmp_path):
    (tmp_path / "a.jpg").write_bytes(ASTRONAUT_JPEG)
    (tmp_path / "b.jpg").write_bytes(CAT_JPEG)
    return sorted(tmp_path.iterdir())


def get_conv_prefixes(model):
    nodes = enumerate(model.config.graph)
    return [f"layers.{index}.conv" for index, node in nodes if isinstance(node, Conv)]


def test_calibration_is_kept_if_int8_is_accurate(model, image_paths):
    calibrated, message = calibrate_if_accurate(model, image_paths)
    assert message.startswith("Calibrated for int8")
    assert len(calibrated.activation_ranges) == 5  # the input, and 4 convolutions before the head


def test_calibration_is_declined_if_int8_loses_accuracy(model, image_paths):
    # One very large channel takes most of the 256 levels of the next convolution's input.
    first, second, *_ = get_conv_prefixes(model)
    weights = {key: tensor.clone() for key, tensor in model.weights.items()}
    weights[f"{first}.bias"][0], weights[f"{second}.weight"][:, 0] = 200, 0
    result, message = calibrate_if_accurate(replace(model, weights=weights), image_paths)
    assert message.startswith("Int8 would lose about")
    assert not result.activation_ranges


def test_calibration_is_declined_if_images_have_too_few_objects(model, image_paths):
    biases = {f"{prefix}.bias" for prefix in get_conv_prefixes(model)[-2:]}
    weights = model.weights | {key: model.weights[key] - 20 for key in biases}
    result, message = calibrate_if_accurate(replace(model, weights=weights), image_paths)
    assert "needs 30 objects" in message
    assert not result.activation_ranges
