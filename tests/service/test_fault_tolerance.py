"""Overload, faults and shutdown, against real processes with the fake engine."""

import os
import socket
from contextlib import ExitStack

import pytest

from model.cpu import COMPUTE_NICENESS
from tests.support.fake_engine import FAKE_ENGINE_COMMAND, make_control_image
from tests.support.http import (
    get_marker,
    post_control_image,
    read_status_code,
    start_blocking_request,
    start_post,
)
from tests.support.servers import run_yolod, wait_until


@pytest.fixture(scope="module", params=[1, 2], ids=["in-process", "IPC"])
def limited_server(request):
    with run_yolod(
        "--workers",
        request.param,
        "--max-queue",
        4,
        "--max-upload",
        "1MB",
        "--timeout",
        2,
        program=FAKE_ENGINE_COMMAND,
    ) as server:
        yield server


def wait_for_queue_depth(server, depth):
    wait_until(lambda: server.get_metric("yolod_queue_depth") == depth, 30)


@pytest.mark.parametrize("limited_server", [1], indirect=True)
def test_queued_images_share_a_batch_and_a_full_queue_returns_503(limited_server, executor):
    batch_count = limited_server.get_metric("yolod_batch_size_count")
    start_blocking_request(limited_server, executor, delay=1)
    waiting = [
        executor.submit(post_control_image, limited_server, marker=marker)
        for marker in (21, 22, 23)
    ]
    wait_for_queue_depth(limited_server, 4)
    refused = post_control_image(limited_server)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    with start_post(limited_server, b"", length=999) as unread:
        assert read_status_code(unread) == 503
    assert [limited_server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [
        200,
        200,
    ]
    assert [get_marker(future.result()) for future in waiting] == [21, 22, 23]
    assert limited_server.get_metric("yolod_batch_size_count") == batch_count + 2
    assert limited_server.get_metric("yolod_dropped_total", reason="queue_full") == 2


def test_nan_fails_only_its_image_and_an_engine_error_only_its_batch(limited_server, executor):
    start_blocking_request(limited_server, executor, delay=0.5)
    bad, good = (
        executor.submit(post_control_image, limited_server, "return NaN"),
        executor.submit(post_control_image, limited_server, marker=33),
    )
    assert (bad.result().status_code, get_marker(good.result())) == (500, 33)
    assert "non-finite" in bad.result().json()["detail"]
    assert "CUDA error" in post_control_image(limited_server, "fail once").json()["detail"]
    assert get_marker(post_control_image(limited_server, marker=34)) == 34


def test_timed_out_and_disconnected_requests_are_dropped(limited_server, executor):
    images = limited_server.get_metric("yolod_batch_size_sum")
    slow = start_blocking_request(limited_server, executor, delay=3)
    with start_post(limited_server, make_control_image()):
        wait_for_queue_depth(limited_server, 2)
    start_post(limited_server, b"half", length=999).close()
    assert [post_control_image(limited_server).status_code, slow.result().status_code] == [504, 504]
    assert get_marker(post_control_image(limited_server, marker=35)) == 35
    assert (
        limited_server.get_metric("yolod_batch_size_sum") == images + 2
    )  # the slow one and the last
    assert limited_server.get_metric("yolod_dropped_total", reason="deadline") == 2
    assert limited_server.get_metric("yolod_dropped_total", reason="disconnect") == 2
    assert limited_server.get_metric("yolod_requests_total", code="499") == 2


def test_stalled_uploads_hold_no_permits_and_return_408(limited_server):
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(start_post(limited_server, b"ab", length=999)) for _ in range(8)
        ]
        assert post_control_image(limited_server).status_code == 200
        assert {read_status_code(connection) for connection in stalled} == {408}


def test_oversized_body_and_batch_return_413(limited_server):
    with start_post(limited_server, b"", length=10**6 + 1) as unread:
        assert read_status_code(unread) == 413
    assert limited_server.http.post("/v1/detect", content=[bytes(10**5)] * 11).status_code == 413
    batch = limited_server.http.post("/v1/detect/batch", files=[("f", make_control_image())] * 5)
    assert (batch.status_code, "at most 4" in batch.text) == (413, True)
    assert limited_server.get_metric("yolod_queue_depth") == 0


@pytest.mark.parametrize(
    "data",
    [
        b"GET /healthz HTTP/1.1\r\nX: " + b"a" * 70_000,
        b"CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n" * 100,
        b"\x16\x03\x01 hello",
    ],
    ids=["endless header", "tunnel", "deep pipeline", "TLS"],
)
def test_invalid_http_returns_400(limited_server, data):
    with socket.create_connection(("127.0.0.1", limited_server.port), timeout=30) as connection:
        connection.sendall(data)
        assert read_status_code(connection) == 400
    assert post_control_image(limited_server).status_code == 200


@pytest.mark.parametrize("chunk_size", [7, 10**6])
def test_upgrade_header_keeps_the_body_at_any_chunk_size(limited_server, chunk_size):
    headers = "POST /v1/detect HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    headers += "Content-Length: {}\r\n\r\n"
    last = b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    data = (headers.format(len(make_control_image())).encode() + make_control_image()) * 2 + last
    with socket.create_connection(("127.0.0.1", limited_server.port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for start in range(0, len(data), chunk_size):
            connection.sendall(data[start : start + chunk_size])
        with connection.makefile("rb") as responses:
            assert responses.read().count(b"HTTP/1.1 200") == 3


def test_total_upload_memory_is_bounded(server):
    partial_body = bytes((64 << 20) - 1)
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(start_post(server, partial_body, length=64 << 20))
        server.wait_until_idle()  # or the next request might displace the last upload
        assert post_control_image(server).status_code == 503
        assert server.get_metric("yolod_dropped_total", reason="upload_memory") >= 1
    assert wait_until(lambda: post_control_image(server).status_code == 200, 10)


@pytest.mark.parametrize(
    ("behavior", "expected_message"),
    [("hang", "not responded"), ("fail permanently", "stopped working")],
)
def test_dead_engine_fails_pending_requests_and_exits(executor, behavior, expected_message):
    with run_yolod("--watchdog", 1.5, "--drain-delay", 1, program=FAKE_ENGINE_COMMAND) as server:
        first = start_blocking_request(server, executor, behavior, delay=0.5)
        for response in (post_control_image(server), first.result(), server.http.get("/healthz")):
            assert (response.status_code, expected_message in response.text) == (503, True)
        assert server.process.wait(30) == 1
        assert expected_message in server.read_log()[-1]["message"]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_sigterm_fails_readiness_and_completes_accepted_requests(executor, worker_count):
    with run_yolod(
        "--workers", worker_count, "--drain-delay", 1, program=FAKE_ENGINE_COMMAND
    ) as server:
        slow = start_blocking_request(server, executor, delay=2, marker=41)
        server.process.terminate()
        wait_until(lambda: server.http.get("/readyz").status_code == 503, 10)
        assert server.http.get("/healthz").status_code == 200
        assert [get_marker(post_control_image(server, marker=42)), get_marker(slow.result())] == [
            42,
            41,
        ]
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("limited_server", [1], indirect=True)
def test_decoding_and_inference_threads_have_a_lower_priority_than_the_event_loop(limited_server):
    assert post_control_image(limited_server).status_code == 200
    worker = limited_server.get_process_tree()[1]
    values = [os.getpriority(os.PRIO_PROCESS, thread.id) for thread in worker.threads()]
    assert values.count(worker.nice() + COMPUTE_NICENESS) >= 2


def test_worker_uses_sched_batch_unless_a_policy_is_set(limited_server):
    assert os.sched_getscheduler(wait_until(limited_server.get_worker_pids)[0]) == os.SCHED_BATCH
    with run_yolod(program=["chrt", "--idle", "0", *FAKE_ENGINE_COMMAND]) as server:
        assert os.sched_getscheduler(wait_until(server.get_worker_pids)[0]) == os.SCHED_IDLE
