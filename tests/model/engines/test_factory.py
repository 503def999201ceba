import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.numpy
from PIL import Image

from model import checkpoint
from model.cache import DiskCache
from model.engines.factory import create_engine, load_detector, try_calibrate_int8
from model.engines.openvino_cache import PACKAGE_DIRECTORY, compute_cache_key
from model.errors import YolodError
from model.files import SAMPLE_IMAGE_PATH
from model.model_file import read_model_file
from model.types import PostprocessParams
from tests.support.images import ASTRONAUT_JPEG, encode_image

DETECT_SCRIPT = """
import json, sys
from model.engines.devices import resolve_device
from model.engines.factory import load_detector
from model.files import SAMPLE_IMAGE_PATH
from model.types import PostprocessParams

assert not {"torch", "openvino"} & set(sys.modules)
detector = load_detector(sys.argv[1], resolve_device("cpu"), core_count=1, warm_up=False)
detections = detector.detect(SAMPLE_IMAGE_PATH.read_bytes(), PostprocessParams())
print(json.dumps({"scores": detections.scores.tolist(), "imported_torch": "torch" in sys.modules}))
"""


def detect_sample_image(detector):
    return detector.detect(SAMPLE_IMAGE_PATH.read_bytes(), PostprocessParams())


def detect_in_subprocess(model_path, cache_home):
    """Run from a directory with an unrelated `model` package, which must not be imported."""
    (model_path.parent / "model").mkdir(exist_ok=True)
    (model_path.parent / "model/__init__.py").write_text("raise ImportError")
    variables = {"XDG_CACHE_HOME": str(cache_home), "PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", DETECT_SCRIPT, model_path.name],
        cwd=model_path.parent,
        env=os.environ | variables,
        timeout=300,
    )
    return json.loads(output)


@pytest.fixture(scope="module")
def model_path(resnet18_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.safetensors"
    checkpoint.save(resnet18_checkpoint.with_shapes([(272, 272)]), path)
    return path


@pytest.fixture(scope="module")
def cold_start(model_path, tmp_path_factory):
    """The cache home that a first start filled, and that start's result."""
    cache_home = tmp_path_factory.mktemp("cache")
    return cache_home, detect_in_subprocess(model_path, cache_home)


def test_warm_start_reuses_cache_entry_without_torch(model_path, cold_start):
    cache_home, cold_result = cold_start
    (entry_path,) = (cache_home / "yolod").iterdir()
    inode = entry_path.stat().st_ino
    assert detect_in_subprocess(model_path, cache_home) == cold_result
    assert not cold_result["imported_torch"]
    assert entry_path.stat().st_ino == inode


def test_cached_engine_matches_eager_engine(model_path, cold_start):
    detector = load_detector(str(model_path), "cpu", core_count=2, eager=True)
    assert (detector.engine.name, detector.sha256) == ("eager", read_model_file(model_path).sha256)
    expected_score = detect_sample_image(detector).scores[0]
    assert cold_start[1]["scores"][0] == pytest.approx(expected_score, abs=0.1)


def test_warm_start_verifies_engine(model_path, cold_start, tmp_path, monkeypatch):
    key = compute_cache_key(read_model_file(model_path), "int8")
    arrays = safetensors.numpy.load(DiskCache(cold_start[0] / "yolod").read_entry(key))
    arrays["candidates/0"] = arrays["candidates/0"] * 0
    DiskCache(tmp_path / "yolod").write_entry(key, safetensors.numpy.save(arrays))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(YolodError, match="disagrees with the reference"):
        load_detector(str(model_path), "cpu", core_count=1)
    detector = load_detector(str(model_path), "cpu", core_count=1, warm_up=False)
    with pytest.raises(YolodError, match="disagrees with the reference"):
        detect_sample_image(detector)


def test_calibration_is_discarded_if_int8_fails_verification(resnet18_checkpoint, tmp_path):
    uncalibrated = replace(resnet18_checkpoint.with_shapes([(320, 320)]), activation_ranges={})
    blank_image = Image.new("RGB", (64, 64), uncalibrated.config.padding)
    (tmp_path / "blank").write_bytes(encode_image(blank_image))
    (tmp_path / "typical").write_bytes(ASTRONAUT_JPEG)
    assert try_calibrate_int8(uncalibrated, [tmp_path / "typical"])[0].activation_ranges
    assert not try_calibrate_int8(uncalibrated, [tmp_path / "blank"])[0].activation_ranges


def test_unsupported_precision_is_rejected(resnet18_checkpoint):
    with pytest.raises(YolodError, match="int8 or float32, not in float16"):
        load_detector("resnet18", "cpu", core_count=1, precision="float16")
    uncalibrated = replace(resnet18_checkpoint, activation_ranges={})
    with pytest.raises(YolodError, match="in float32, not in int8"):
        create_engine(uncalibrated, "cpu", core_count=1, precision="int8")
