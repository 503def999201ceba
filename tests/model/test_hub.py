"""`resnet50`, whose backbone comes from the model hub."""

import os
import socket
import subprocess

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from model import checkpoint, hub
from model.files import SAMPLE_IMAGE_PATH
from tests.support.servers import ROOT, YOLOD_COMMAND


@pytest.fixture
def detect_offline(tmp_path):
    """Run `yolod detect` with no converted models, and a hub that refuses every connection."""

    def run_detect(model="resnet50", **variables):
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
            "no_proxy": "*",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        return subprocess.run(
            [*YOLOD_COMMAND, "detect", "--model", model, SAMPLE_IMAGE_PATH],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )

    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        yield run_detect


def get_error_message(process):
    assert (process.returncode, process.stdout) == (1, "")
    return process.stderr.splitlines()[-1]


def test_cached_backbone_needs_no_network(resnet50, detect_offline, tmp_path):
    checkpoint.save(resnet50.with_shapes([(384, 384)]), tmp_path / "model")  # omits the backbone
    process = detect_offline(tmp_path / "model", HF_HUB_CACHE=HF_HUB_CACHE)
    assert process.returncode == 0, process.stderr
    assert "person" in process.stdout


def test_missing_backbone_error_names_remedy_when_offline(detect_offline, tmp_path):
    message = get_error_message(detect_offline(HF_HUB_CACHE=str(tmp_path)))
    assert "facebook/detr-resnet-50 is not cached" in message
    assert "HF_HOME" in message


def test_corrupt_backbone_is_rejected(detect_offline, tmp_path):
    revision = hub.SOURCES["resnet50-coco"].revision
    path = tmp_path / f"models--facebook--detr-resnet-50/snapshots/{revision}/model.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"truncated")
    message = get_error_message(detect_offline(HF_HUB_CACHE=str(tmp_path)))
    assert f"{path} does not match its hash" in message
