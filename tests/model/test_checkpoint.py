import dataclasses
import hashlib

import pytest
import torch
from safetensors.torch import save_file

from model import checkpoint, networks
from model.config import ModelConfig
from model.errors import YolodError
from model.model_file import BUNDLED_MODEL_DIRECTORY, read_model_file


@pytest.fixture
def tiny_checkpoint(resnet18_checkpoint):
    return checkpoint.Checkpoint(
        resnet18_checkpoint.config, {"a": torch.ones(4, 16)}, {"b": torch.zeros(2)}
    )


def test_save_and_load_round_trip(tiny_checkpoint, tmp_path):
    checkpoint.save(tiny_checkpoint, tmp_path / "m")
    loaded = checkpoint.load(tmp_path / "m")
    assert loaded.config == tiny_checkpoint.config
    torch.testing.assert_close(
        loaded.get_stored_tensors(), tiny_checkpoint.get_stored_tensors(), rtol=0, atol=0
    )
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda data: data[:-10], "cannot be read"),
        (lambda data: data[:-10] + b"\1" * 10, "do not match their hash"),
        (lambda data: data.replace(b'_format":"4"', b'_format":"9"'), "newer yolod"),
        (lambda data: data.replace(b"letterbox", b"stretched"), "do not match their hash"),
        (lambda data: data.replace(b"58.395", b"18.395"), "do not match their hash"),
        (lambda data: data.replace(b"weights/a", b"weights/c"), "do not match their hash"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "do not match their hash"),
        (lambda data: data.replace(b"[4,16]", b"[16,4]"), "do not match their hash"),
        (lambda data: data.replace(b'_format":"4"', b'_format":"3"'), "do not match their hash"),
        (lambda data: data.replace(b'_format":"4"', b'_format":"1"'), "do not match their hash"),
        (lambda data: data.replace(b'_format":"4"', b'_format":"0"'), "yolod_format is '0'"),
    ],
)
def test_load_names_cause_of_corruption(tiny_checkpoint, tmp_path, corrupt, expected_message):
    path = tmp_path / "m"
    checkpoint.save(tiny_checkpoint, path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(YolodError, match=expected_message):
        checkpoint.load(path)


def test_invalid_models_are_rejected(tiny_checkpoint, tmp_path):
    torch.save(tiny_checkpoint.weights, tmp_path / "pickle")
    save_file(tiny_checkpoint.weights, tmp_path / "bare")
    unknown = dataclasses.replace(
        tiny_checkpoint, config=tiny_checkpoint.config.model_copy(update={"network": "yolov99"})
    )
    expected_messages = {
        "pickle": "cannot be read",
        "bare": "not a yolod model",
        "absent": r"nor a bundled model \(resnet18",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(YolodError, match=expected_message):
            checkpoint.load(tmp_path / name)
    with pytest.raises(YolodError, match="do not match"):
        tiny_checkpoint.build_network()
    with pytest.raises(YolodError, match="unknown network"):
        unknown.build_network()


def test_load_reads_format_4_with_documented_hash(tmp_path):
    spec = '{"name":"a","network":"b","classes":["\u00e9"],"shapes":[[32,32]]}'
    manifest = (
        r'[{"spec":"{\"name\":\"a\",\"network\":\"b\",\"classes\":[\"\u00e9\"],'
        r'\"shapes\":[[32,32]]}","yolod_format":"4"},[["weights/a","float16",[2,3]]],'
        f'"{hashlib.sha256(bytes(12)).hexdigest()}"]'
    )
    digest = hashlib.sha256(manifest.encode()).hexdigest()
    metadata = {"yolod_format": "4", "spec": spec, "sha256": digest}
    save_file({"weights/a": torch.zeros(2, 3, dtype=torch.float16)}, tmp_path / "m", metadata)
    assert read_model_file(tmp_path / "m").sha256 == digest


def test_reported_hash_covers_metadata_of_format_3(tiny_checkpoint, tmp_path):
    def read_hash(spec):
        metadata = {"yolod_format": "3", "spec": spec, "sha256": hashlib.sha256().hexdigest()}
        save_file({}, tmp_path / "m", metadata)
        return read_model_file(tmp_path / "m").sha256

    spec = tiny_checkpoint.config.model_dump_json()
    assert read_hash(spec) != read_hash(spec.replace("58.395", "18.395"))
    with pytest.raises(YolodError, match="invalid resize"):
        read_hash(spec.replace("letterbox", "stretched"))


def test_load_reads_format_1(tmp_path):
    """The file is built without `save`, so that a change there cannot hide an incompatibility."""
    layers = (
        '[{"kind":"convolutional","filters":6,"size":1,"stride":32,"pad":false,"padding":0,'
        '"groups":1,"batch_normalize":false,"activation":"linear"},'
        '{"kind":"yolo","classes":1,"num":1,"anchors":[8.0,4.0],"mask":[],"scale_x_y":1}]'
    )
    config = (
        '{"name":"a","network":"darknet","classes":["ant"],"shapes":[[32,32]],"resize":"stretch",'
        f'"padding":[128,128,128],"mean":[0,0,0],"std":[255,255,255],"layers":{layers}}}'
    )
    tensors = {
        "weights/layers.0.conv.bias": torch.zeros(6),
        "weights/layers.0.conv.weight": torch.zeros(6, 3, 1, 1),
    }
    digest = hashlib.sha256(bytes(4 * 24)).hexdigest()
    save_file(tensors, tmp_path / "m", {"yolod_format": "1", "spec": config, "sha256": digest})
    network = checkpoint.load(tmp_path / "m").build_network()
    assert network.decode(network(torch.ones(1, 3, 32, 32))).tolist() == [[[12, 14, 20, 18, 0.25]]]


@pytest.mark.parametrize(
    ("version", "fields", "layout_hash", "first_candidate"),
    [
        ("1", "", "b82c39d81b7060fa", [-36.569, -43.230, 99.203, 124.909, 0.5862]),
        ("2", ',"cell":16', "293db17c6ef47f85", [-59.353, -9.370, 91.201, 59.063, 0.5526]),
    ],
)
def test_resnet18_output_is_unchanged_for_older_formats(
    tmp_path, version, fields, layout_hash, first_candidate
):
    """Synthetic weights. The hash and output are from the release that wrote that format."""

    def make_synthetic_tensor(t):
        noise = torch.arange(t.numel(), dtype=torch.float64).square().sin().view(t.shape)
        return (noise * 2 / t[0].numel() ** 0.5 if t.ndim > 1 else 0.5 + noise / 4).to(t.dtype)

    config = '{"name":"a","network":"yolov1-resnet18","classes":["ant"],"shapes":[[32,32]]'
    config += fields + "}"
    state = sorted(
        networks.build_network(ModelConfig.model_validate_json(config)).state_dict().items()
    )
    layout = repr([(name, list(t.shape)) for name, t in state])
    assert hashlib.sha256(layout.encode()).hexdigest().startswith(layout_hash)
    tensors = {f"weights/{name}": make_synthetic_tensor(t) for name, t in state}
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors.values())).hexdigest()
    save_file(tensors, tmp_path / "m", {"yolod_format": version, "spec": config, "sha256": digest})
    network = checkpoint.load(tmp_path / "m").build_network()
    candidate = network.decode(network(torch.ones(1, 3, 32, 32)))[0, 0].tolist()
    assert candidate == pytest.approx(first_candidate, rel=1e-3)


def test_bundled_models_total_under_48_mb():
    assert 0 < sum(path.stat().st_size for path in BUNDLED_MODEL_DIRECTORY.iterdir()) < 48e6
