import os
import socket
import subprocess

import pytest

from service.settings import ServeSettings
from tests.support.servers import YOLOD_COMMAND


def run_failing_server(*flags, **env):
    """Return the single line that `yolod serve` prints when it fails to start."""
    command = [*YOLOD_COMMAND, "serve", "--port", "0", *map(str, flags)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | env)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    return run.stderr


def test_flags_override_variables_and_invalid_values_are_named(run_cli, monkeypatch):
    monkeypatch.setenv("YOLOD_MAX_UPLOAD", "2MB")
    monkeypatch.setenv("YOLOD_CORS_ORIGINS", "https://a.example, https://b.example")
    monkeypatch.setenv("YOLOD_PORT", "tcp://127.0.0.1:80")
    settings = ServeSettings(port="9")
    assert (settings.port, settings.max_upload, len(settings.cors_origins)) == (9, 2_000_000, 2)
    assert run_cli("serve")[0].startswith("yolod: YOLOD_PORT is 'tcp://")
    assert run_cli("serve", "--port", 0, "--device", "gpu")[0].startswith(
        "yolod: --device is 'gpu'"
    )


def test_key_file_is_stripped_and_must_not_be_blank(run_cli, tmp_path):
    file = tmp_path / "key"
    file.write_bytes(b"\xef\xbb\xbfsesame\r\n")
    assert ServeSettings(api_key_file=file).api_key.get_secret_value() == "sesame"
    file.write_text("\n")
    assert "not blank" in run_cli("serve", "--api-key-file", file)[0]


def test_port_in_use_fails_with_one_line():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot listen on" in run_failing_server("--port", listener.getsockname()[1])


def test_missing_gpu_fails_with_one_line():
    assert "--gpus all" in run_failing_server("--device", "cuda", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("worker_count", [1, 2])
def test_corrupt_model_fails_with_one_line(worker_count):
    message = run_failing_server("--workers", worker_count, "--model", __file__)
    assert "cannot be read as a yolod model" in message
