import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from model import checkpoint
from model.conversion.onnx_import import read_onnx
from model.detector import Detector
from model.engines.eager import EagerEngine
from model.errors import YolodError
from model.types import PostprocessParams
from tests.support import onnx_files
from tests.support.engines import make_distinct_images
from tests.support.onnx_files import CLASSES, HEIGHT, WIDTH, build_model, write_model


def import_model(directory, model, **options):
    return read_onnx("test", *write_model(directory, model), **options)


def find_node(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def set_attribute(node, name, value):
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


@pytest.mark.parametrize(
    ("family", "resize"), [("yolov5", "centred"), ("yolov8", "centred"), ("yolox", "letterbox")]
)
def test_import_matches_source_graph_in_a_batch(tmp_path, family, resize):
    checkpoint.save(import_model(tmp_path, build_model(family)), tmp_path / "model")
    model = checkpoint.load(tmp_path / "model")
    config = model.config
    assert (config.network, config.resize, config.padding) == (f"onnx-{family}", resize, (114,) * 3)
    assert not config.end_to_end
    images = make_distinct_images(model, (WIDTH, HEIGHT), 2)
    expected = [onnx_files.compute_expected_candidates(family, pixels) for pixels in images]
    np.testing.assert_allclose(EagerEngine(model).run(images), expected, rtol=1e-4, atol=1e-3)


def test_end_to_end_detections_are_the_source_output_without_nms(tmp_path):
    source = build_model("end-to-end")
    model = import_model(tmp_path, source)
    (pixels,) = make_distinct_images(model, (WIDTH, HEIGHT), 1)
    expected = onnx_files.run_model(source, np.float32(pixels.transpose(2, 0, 1)[None] / 255))[0]
    params = PostprocessParams(confidence=0, iou=0.1, max_detections=onnx_files.TOP_K)
    actual = Detector(model.config, "", EagerEngine(model)).detect(pixels, params)
    assert actual.class_ids.tolist() == expected[:, 5].tolist()
    np.testing.assert_allclose(actual.scores, expected[:, 4], atol=1e-5)
    expected_boxes = expected[:, :4].clip(0, (WIDTH, HEIGHT) * 2)
    np.testing.assert_allclose(actual.boxes, expected_boxes, atol=1e-3)


@pytest.mark.parametrize("family", ["yolov8", "end-to-end"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": np.float16},
        {"shape": ("batch", 3, "height", "width")},
        {"shape": (4, 3, HEIGHT, WIDTH)},
    ],
    ids=["float16", "dynamic", "static batch"],
)
def test_import_gives_same_model_for_each_export_option(tmp_path, family, options):
    expected = import_model(tmp_path, build_model(family))
    actual = import_model(tmp_path, build_model(family, **options))
    assert actual.config == expected.config
    torch.testing.assert_close(actual.weights, expected.weights)


def test_import_sorts_nodes_topologically(tmp_path):
    source = build_model("yolov8")
    source.graph.node.append(source.graph.node.pop(0))
    assert import_model(tmp_path, source).config.network == "onnx-yolov8"


def test_import_reads_names_and_license_from_metadata(tmp_path):
    path, _ = write_model(tmp_path, build_model("yolov5", license="MIT\x1b[2J"))
    config = read_onnx("test", path).config
    assert (config.classes, config.license) == (CLASSES, "MIT [2J")


def test_size_applies_only_to_dynamic_input(tmp_path):
    with pytest.raises(YolodError, match="--size is 128, but the input is fixed at 96x64"):
        import_model(tmp_path, build_model("yolov8"), size=128)


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        ({"task": "segment"}, "segmentation models are not supported"),
        ({"task": "pose"}, "pose models are not supported"),
        ({"task": "obb"}, "oriented-box models are not supported"),
        ({"task": "classify"}, "classification models are not supported"),
        ({"end2end": "True"}, "no TopK operator"),
        ({"names": "None"}, "pass --names"),
        ({"names": "{0: 'a', 2: 'b', 3: 'c'}"}, "pass --names"),
        ({"names": "['a', 'a', 'b']"}, "must be unique"),
        ({"names": "['a', 'b']"}, "3 classes, but the metadata has 2 names"),
        ({"names": "dict(a=1)"}, "names is malformed"),
        ({"imgsz": "'large'"}, "imgsz must be"),
    ],
)
def test_import_refuses_metadata(tmp_path, metadata, expected_message):
    path, _ = write_model(tmp_path, build_model("yolov8", **metadata))
    with pytest.raises(YolodError, match=expected_message):
        read_onnx("test", path)


@pytest.mark.parametrize(
    ("field", "value", "expected_message"),
    [
        ("op_type", "Erf", "unsupported operators: 'Erf'"),
        ("op_type", "QuantizeLinear", "a quantized export"),
        ("op_type", "NonMaxSuppression", "export without NMS"),
        ("op_type", "Floor", "Floor node .* only on constants"),
        ("domain", "com.example", "unsupported operators: 'com.example.Sigmoid'"),
    ],
)
def test_import_refuses_operator_by_name(tmp_path, field, value, expected_message):
    source = build_model("yolov8")
    setattr(find_node(source, "Sigmoid"), field, value)
    with pytest.raises(YolodError, match=expected_message):
        import_model(tmp_path, source)


@pytest.mark.parametrize(
    ("operator", "name", "value", "expected_message"),
    [
        ("Conv", "strides", "two", "strides"),
        ("Conv", "pads", [0, 0, 1, 1], "symmetric"),
        ("Conv", "auto_pad", "SAME_UPPER", "auto_pad"),
        ("Conv", "group", 0, ""),
        ("Resize", "mode", "linear", "mode='linear'"),
        ("Resize", "coordinate_transformation_mode", "align_corners", "align_corners"),
        ("Softmax", "axis", 0, "batch axis"),
        ("Softmax", "axis", 9, "axis"),
        ("Transpose", "perm", [1, 0, 2], "batch axis"),
    ],
)
def test_import_refuses_attribute(tmp_path, operator, name, value, expected_message):
    source = build_model("yolov8")
    set_attribute(find_node(source, operator), name, value)
    with pytest.raises(YolodError, match=f"{operator} node .*{expected_message}"):
        import_model(tmp_path, source)


def test_import_refuses_external_data(tmp_path):
    source = build_model("yolov8")
    tensor = source.graph.initializer[0]
    (tmp_path / "weights.bin").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(tmp_path / "weights.bin"))
    with pytest.raises(YolodError, match="external data"):
        import_model(tmp_path, source)


def test_import_refuses_oversized_constant_before_allocating_it(tmp_path):
    source = build_model("yolov8")
    source.graph.initializer.append(numpy_helper.from_array(np.array([2**20, 2**20]), "shape"))
    source.graph.node.append(helper.make_node("ConstantOfShape", ["shape"], ["large"]))
    with pytest.raises(YolodError, match="exceeds"):
        import_model(tmp_path, source)


def test_import_refuses_mask_output_without_metadata(tmp_path):
    source = build_model("yolov5")
    name = find_node(source, "Conv").output[0]
    source.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4))
    with pytest.raises(YolodError, match="segmentation"):
        import_model(tmp_path, source)


def test_import_refuses_unknown_output_form(tmp_path):
    source = build_model("yolox")
    source.graph.output[0].name = source.graph.node[-1].input[0]  # undecoded, but channels first
    with pytest.raises(YolodError, match=r"output of shape \(1, 8, 120\)"):
        import_model(tmp_path, source)


def test_import_refuses_top_k_that_changes_boxes(tmp_path):
    source = build_model("end-to-end")
    inputs = source.graph.node[-1].input
    inputs[0], inputs[1] = inputs[1], inputs[0]
    with pytest.raises(YolodError, match="TopK output"):
        import_model(tmp_path, source)


def test_import_raises_only_yolod_error_for_corrupt_file(tmp_path):
    path, _ = write_model(tmp_path, build_model("end-to-end"))
    data, rng, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for index in rng.integers(len(data), size=40):
        path.write_bytes(data[:index] + rng.bytes(1) + data[index + 1 :])
        try:
            read_onnx("test", path)
        except YolodError:
            error_count += 1
    assert error_count
    for contents in b"", b"[net]\nwidth=416\n", data[:1000]:
        path.write_bytes(contents)
        with pytest.raises(YolodError, match="not an ONNX file"):
            read_onnx("test", path)
