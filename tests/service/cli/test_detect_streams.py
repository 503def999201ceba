"""`yolod detect` with URLs and the standard input."""

import json
import signal
import subprocess

import pytest

from service.cli.main import main
from tests.support.images import CAT_JPEG
from tests.support.servers import ROOT, YOLOD_COMMAND, wait_until

av = pytest.importorskip("av")  # GPU hosts lack it
from tests.support.streams import run_camera  # noqa: E402


@pytest.mark.parametrize(
    ("scheme", "stop_signal"), [("rtsp", signal.SIGTERM), ("http", signal.SIGINT)]
)
def test_signal_during_outage_keeps_recording_and_prints_no_credentials(
    scheme, stop_signal, tmp_path
):
    stdout_path, stderr_path, output_directory = (tmp_path / n for n in ("out", "err", "saved"))
    with run_camera(scheme) as camera, stdout_path.open("w") as out, stderr_path.open("w") as err:
        command = [*YOLOD_COMMAND, "detect", f"{camera.url}?key=s3cr", "--save", output_directory]
        command[:0] = "env", "--default-signal=INT"  # a shell's background jobs ignore it
        with subprocess.Popen(command, stdout=out, stderr=err, cwd=ROOT) as process:
            try:
                wait_until(lambda: stdout_path.read_text().count("\n") >= 5)
                camera.mode = "disconnect"
                wait_until(stderr_path.read_text)
                process.send_signal(stop_signal)
                assert process.wait(60) == 128 + stop_signal
            finally:
                process.kill()
    assert "s3cr" not in stdout_path.read_text() + stderr_path.read_text()
    assert all("reconnecting in" in line for line in stderr_path.read_text().splitlines())
    lines = [json.loads(line) for line in stdout_path.read_text().splitlines()]
    assert lines[0]["source"] == f"{scheme}://***@{camera.address}/live?key=***"
    assert [path.name for path in output_directory.iterdir()] == ["127-0-0-1.mp4"]
    with av.open(lines[0]["saved"]) as container:
        timestamps = [frame.time for frame in container.decode()]
    assert timestamps == pytest.approx([line["timestamp"] for line in lines], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("URL", "401 Unauthorized"),
        ("URL a.jpg", "must be the last source"),
        ("a.jpg --show URL", "unrecognized arguments"),
        ("a.jpg --confidence URL", "valid number"),
        ("a.jpg --format=URL", "invalid choice"),
        ("a.jpg --classes URL", "is not one of"),
        ("a.jpg --model URL", "***@"),
        ("ftp://admin:wrong@127.0.0.1/a", "not a file or a valid URL"),
        ("rtsp://admin:wrong/wrong@127.0.0.1/a", "percent-encoded"),
        ("admin:wrong@127.0.0.1/a", "not a file or a valid URL"),
    ],
)
def test_error_prints_no_password(arguments, expected_message, capfd):
    with run_camera("rtsp") as camera, pytest.raises(SystemExit) as error:
        main(["detect", *arguments.replace("URL", camera.url.replace("s3cr", "wrong")).split()])
    output = "".join([*capfd.readouterr(), str(error.value.code)])
    assert expected_message in output
    assert "wrong" not in output


def test_standard_input_is_read_as_an_image(tmp_path):
    command = [*YOLOD_COMMAND, "detect", "-", "--save", tmp_path]
    line = json.loads(subprocess.check_output(command, input=CAT_JPEG, cwd=ROOT))
    assert (line["source"], line["saved"]) == ("-", str(tmp_path / "stdin.jpg"))
    assert line["detections"][0]["label"] == "cat"


def test_standard_input_is_refused_twice(run_cli):
    assert "only once" in run_cli("detect", "-", "-")[0]
