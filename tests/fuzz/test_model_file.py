"""Only YolodError may escape the parsing of a model file, and no changed model may load."""

import hashlib
import json
import random
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from model import checkpoint
from model.config import ModelConfig
from model.errors import YolodError
from model.model_file import read_model_file

CONFIG = ModelConfig(
    name="a",
    network="darknet",
    classes=("ant",),
    shapes=((32, 32),),
    layers=[{"kind": "shortcut", "from": -1}, {"kind": "yolo", "anchors": [8, 4]}],
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values) | st.dictionaries(st.text(max_size=5), values),
    max_leaves=5,
)
DTYPE_BITS = {"BOOL": 8, "U16": 16, "BF16": 16, "F8_E4M3": 8, "F8_E8M0": 8, "F4": 4, "C64": 64}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model"


def write_format_3(path, spec, version="3", dtype="U8", shape=(0,), data=b""):
    """The hash of format 3 ignores the metadata, so the mutations reach the config's parser."""
    metadata = {"yolod_format": version, "spec": spec, "sha256": hashlib.sha256(data).hexdigest()}
    tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"__metadata__": metadata, "weights/a": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def test_load_rejects_bit_flip_or_returns_identical_model(path):
    expected = checkpoint.Checkpoint(CONFIG, {"a": torch.ones(2, 3)}, {"b": torch.zeros(2)})
    checkpoint.save(expected, path)
    data, rng = path.read_bytes(), random.Random(0)
    for index in range(len(data)):
        mutated = bytearray(data)
        mutated[index] ^= 1 << rng.randrange(8)
        path.write_bytes(mutated)
        with suppress(YolodError):
            assert checkpoint.load(path).compute_sha256() == expected.compute_sha256()


@given(st.sampled_from([*ModelConfig.model_fields, "unknown"]), JSON_VALUES)
def test_load_raises_only_yolod_error_for_any_field_value(path, field, value):
    write_format_3(path, json.dumps(CONFIG.model_dump(by_alias=True) | {field: value}))
    with suppress(YolodError):
        assert checkpoint.load(path).config.classes


@given(st.text() | JSON_VALUES.map(json.dumps), st.just("3") | st.text(max_size=3))
@example("[" * 100_000, "3")
@example("{}", "9" * 5000)
def test_read_rejects_arbitrary_metadata(path, spec, version):
    write_format_3(path, spec, version)
    with pytest.raises(YolodError):
        read_model_file(path)


@pytest.mark.parametrize("shape", [(2,), (0, 2), (2,) + (1,) * 70, (0, 2**63), (0, 2**62, 4)])
@pytest.mark.parametrize("dtype", DTYPE_BITS)
def test_load_raises_only_yolod_error_for_any_tensor_layout(path, dtype, shape):
    data = bytes(0 if 0 in shape else DTYPE_BITS[dtype] // 4)
    write_format_3(path, CONFIG.model_dump_json(by_alias=True), "3", dtype, shape, data)
    with suppress(YolodError):
        assert checkpoint.load(path).weights["a"].shape == shape
