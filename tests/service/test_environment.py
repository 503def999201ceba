"""A stalled log, a contested port and a crashing decoder, against real processes."""

import os
import signal
import subprocess
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest
from PIL import Image

from model.errors import YolodError
from service.listeners import Listeners
from service.logging_config import MAX_QUEUED_ENTRIES
from tests.support.fake_engine import FAKE_ENGINE_COMMAND
from tests.support.http import connect, post_control_image, start_post
from tests.support.images import encode_image
from tests.support.servers import find_free_port, run_server, run_yolod, wait_until


@pytest.fixture(scope="module")
def large_png():
    return encode_image(Image.new("RGB", (7000, 7000)), "PNG", compress_level=1)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_unread_log_drops_lines_and_blocks_neither_serving_nor_sigterm(tmp_path, worker_count):
    os.mkfifo(pipe_path := tmp_path / "log")
    reader, port = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), find_free_port()
    command = ["sh", "-c", 'exec "$@" 2>"$0"', pipe_path, *FAKE_ENGINE_COMMAND, "serve"]
    with run_server(
        [*command, "--port", port, "--workers", worker_count], port, "/readyz"
    ) as server:
        with connect(server) as connection:
            for _ in range(MAX_QUEUED_ENTRIES // 50 + 20):
                connection.sendall(b"GET /absent HTTP/1.1\r\nHost: x\r\n\r\n" * 50)
                responses = b""
                while responses.count(b'"status":404') < 50:
                    responses += connection.recv(1 << 16)
        assert post_control_image(server).status_code == 200
        assert server.get_metric("yolod_log_lines_dropped_total") > 0
        server.process.terminate()
        assert server.process.wait(30) == 0
    os.close(reader)


@pytest.mark.parametrize("counts", [(2, 2), (1, 2), (2, 1), (1, 1)])
def test_second_of_two_starting_servers_cannot_listen(counts):
    port = find_free_port()
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(closing(Listeners("127.0.0.1", port, count, 30)))
            for count in counts
        )
        first.listen()
        with pytest.raises(YolodError, match="cannot listen on"):
            second.listen()


def test_multi_worker_server_on_a_used_port_exits(authenticated_server):
    command = [
        *FAKE_ENGINE_COMMAND,
        "serve",
        "--workers",
        "2",
        "--port",
        str(authenticated_server.port),
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, "cannot listen on" in run.stderr) == (1, True)


def test_worker_that_crashes_while_decoding_is_replaced_and_logs_the_request_id(
    large_png, executor
):
    with run_yolod(program=FAKE_ENGINE_COMMAND) as server:
        worker = psutil.Process(wait_until(server.get_worker_pids)[0])
        idle_bytes = worker.memory_info().rss
        assert post_control_image(server).status_code == 200
        response = executor.submit(
            server.http.post,
            "/v1/detect/batch",
            files=[("image", large_png)] * 16,
            headers={"X-Request-ID": "culprit"},
        )
        wait_until(lambda: worker.memory_info().rss > idle_bytes + (100 << 20), 30)
        worker.send_signal(signal.SIGSEGV)
        assert isinstance(response.exception(), httpx.TransportError)
        assert post_control_image(server).status_code == 200
        (entry,) = (item for item in server.read_log() if "request_ids" in item)
        assert (entry["exit_code"], set(entry["request_ids"])) == (-signal.SIGSEGV, {"culprit"})
        assert server.get_metric("yolod_process_restarts_total", role="worker") == 1


def test_abandoned_uploads_are_freed_while_the_decoding_threads_are_busy(large_png):
    upload = large_png + bytes(50 << 20)
    with run_yolod(program=FAKE_ENGINE_COMMAND) as server, ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(start_post(server, large_png))
        for _ in range(16):
            upload_count = server.get_metric("yolod_stage_duration_seconds_count", stage="upload")
            with start_post(server, upload):
                wait_until(
                    lambda count=upload_count: (
                        server.get_metric("yolod_stage_duration_seconds_count", stage="upload")
                        > count
                    )
                )
        assert server.get_metric("yolod_dropped_total", reason="disconnect") >= 8
        # The uploads total 800 MB. Two PNG decodes take 400 MB, and the idle server 150 MB.
        assert server.get_rss_mib() < 900
