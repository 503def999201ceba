"""HTTP workers and an engine process, as real processes with the fake engine."""

import io
import os
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from tests.support.fake_engine import FAKE_ENGINE_COMMAND, GPU_MARKER, make_control_image
from tests.support.http import (
    get_marker,
    post_control_image,
    read_status_code,
    start_blocking_request,
    start_post,
)
from tests.support.images import encode_image
from tests.support.servers import run_yolod, wait_until


def run_ipc_server(*flags):
    return run_yolod("--workers", 2, *flags, program=FAKE_ENGINE_COMMAND)


@pytest.fixture(scope="module")
def ipc_server():
    with run_ipc_server("--max-queue", 4, "--decoder", "gpu", "--watchdog", 3) as server:
        yield server


def find_engine(server):
    """The only child that is not a worker."""
    children = psutil.Process(server.process.pid).children

    def get_other_children():
        return [child for child in children() if child.pid not in server.get_worker_pids()]

    wait_until(lambda: len(get_other_children()) == 1, 30)
    return get_other_children()[0]


def count_shared_mappings(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:yolod-inputs")


def post_on_new_connections(server, count):
    """Return the status codes. The kernel spreads the connections over the workers."""
    with httpx.Client(headers={"Connection": "close"}, trust_env=False) as client:
        url = f"{server.url}/v1/detect"
        return [client.post(url, content=make_control_image()).status_code for _ in range(count)]


def wait_until_all_workers_serve(server):
    wait_until(lambda: set(post_on_new_connections(server, 20)) == {200}, 30)


def test_requests_of_all_workers_share_a_batch_and_each_queue_is_bounded(ipc_server, executor):
    batch_count = ipc_server.get_metric("yolod_batch_size_count", device="cpu")
    blocking = start_blocking_request(ipc_server, executor, delay=2)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(start_post(ipc_server, make_control_image())) for _ in range(40)
        ]
        statuses = sorted(map(read_status_code, connections))
    assert (blocking.result().status_code, statuses) == (200, [200] * 7 + [503] * 33)
    assert ipc_server.get_metric("yolod_batch_size_count") == batch_count + 2


def test_jpeg_is_decoded_by_the_engine_or_else_by_the_worker(ipc_server):
    def post(image):
        return ipc_server.http.post("/v1/detect", content=image)

    square, odd = (Image.new("RGB", (side, side), "black") for side in (272, 273))
    assert ipc_server.http.get("/v1/model").json()["decoder"] == "gpu"
    assert get_marker(post(encode_image(square))) == GPU_MARKER
    for image in (encode_image(square, progressive=True), encode_image(odd)):
        assert post(image).json()["detections"] == []  # a black control image has an empty box
    noise = encode_image(Image.effect_noise((273, 273), 50).convert("RGB"))
    assert Image.open(io.BytesIO(noise)).width % 2
    response = post(noise[: len(noise) // 2] + b"\xff\xd9")
    assert (response.status_code, "truncated" in response.text) == (400, True)


def test_each_process_has_its_own_process_metrics(ipc_server):
    for name in ("worker-0", "worker-1", "engine-0"):
        assert ipc_server.get_metric("process_resident_memory_bytes", process=name) > 1e7


def test_killed_worker_loses_only_its_requests_and_leaks_no_memory(ipc_server, executor):
    engine = find_engine(ipc_server)
    request_count = ipc_server.get_metric("yolod_requests_total", route="/v1/detect", code="200")
    assert set(post_on_new_connections(ipc_server, 20)) == {200}
    blocking = start_blocking_request(ipc_server, executor, delay=1.5)
    victim = psutil.Process(ipc_server.get_worker_pids()[-1])
    with ExitStack() as stack:
        connections = [
            stack.enter_context(start_post(ipc_server, make_control_image())) for _ in range(3)
        ]
        wait_until(lambda: ipc_server.get_metric("yolod_queue_depth") == 4, 10)
        lost_ports = {item.raddr.port for item in victim.net_connections("tcp") if item.raddr}
        victim.kill()
        survivors = [item for item in connections if item.getsockname()[1] not in lost_ports]
        assert [read_status_code(item) for item in survivors] == [200] * len(survivors)
    success_count = 40 + len(survivors) + (blocking.exception() is None)
    assert set(post_on_new_connections(ipc_server, 20)) == {200}
    wait_until(lambda: ipc_server.get_metric("yolod_model_info") == 2, 30)
    total = ipc_server.get_metric("yolod_requests_total", route="/v1/detect", code="200")
    assert total == request_count + success_count
    assert ipc_server.get_metric("yolod_process_restarts_total", role="worker") == 1
    assert ipc_server.get_metric("yolod_queue_depth") == 0
    wait_until(lambda: count_shared_mappings(engine) == 2, 10)


@pytest.mark.parametrize(
    ("behavior", "interrupt", "expected_message"),
    [
        ("fail permanently", None, "stopped working"),
        ("hang", None, "not responded"),
        ("hang", psutil.Process.kill, "has exited"),
        ("hang", psutil.Process.suspend, "has exited"),
    ],
    ids=["sticky error", "hung batch", "killed", "frozen"],
)
def test_failed_engine_gives_503_and_is_restarted(
    ipc_server, executor, behavior, interrupt, expected_message
):
    engine = find_engine(ipc_server)
    restart_count = ipc_server.get_metric("yolod_process_restarts_total", role="engine")
    pending = start_blocking_request(ipc_server, executor, behavior)
    if interrupt:
        interrupt(engine)
    assert (pending.result().status_code, expected_message in pending.result().text) == (503, True)
    wait_until_all_workers_serve(ipc_server)
    assert not engine.is_running()
    assert ipc_server.get_metric("yolod_process_restarts_total", role="engine") == restart_count + 1


def test_readiness_fails_during_a_restart_and_a_failed_restart_exits(tmp_path):
    (model_path := tmp_path / "model").write_text("first")
    with run_ipc_server("--model", model_path) as server:
        engine = find_engine(server)
        model_path.unlink()
        os.mkfifo(model_path)  # the replacement blocks while it loads this
        engine.kill()
        wait_until(lambda: server.http.get("/readyz").status_code == 503, 10)
        assert server.http.get("/healthz").status_code == 200
        assert post_control_image(server).status_code == 503
        model_path.write_bytes(b"\xff")
        assert server.process.wait(30) == 1
        assert "exiting" in server.read_log()[-1]["message"]


def test_restarted_engine_serves_the_current_model_file(tmp_path):
    (model_path := tmp_path / "model").write_text("first")
    with run_ipc_server("--model", model_path) as server:
        model_path.write_text("second")
        find_engine(server).kill()
        wait_until(lambda: server.get_metric("yolod_model_info", sha256="second") == 2, 30)
        assert post_control_image(server).json()["detections"][0]["label"] == "second"


def test_children_exit_when_the_supervisor_is_killed():
    with run_ipc_server() as server:
        children = server.get_process_tree()[1:]
        server.process.kill()

        def is_alive(child):
            return child.is_running() and child.status() != psutil.STATUS_ZOMBIE

        assert len(children) == 3
        wait_until(lambda: not any(map(is_alive, children)), 30)
