"""Deadlines and bounds on connections, against real processes."""

import socket
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.support.fake_engine import FAKE_ENGINE_COMMAND
from tests.support.http import connect, post_control_image, read_status_code, start_post
from tests.support.images import encode_image
from tests.support.servers import run_yolod, wait_until

DESCRIPTOR_LIMIT = 256
GET_HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


def run_limited_server(*flags):
    program = ["prlimit", f"--nofile={DESCRIPTOR_LIMIT}", *FAKE_ENGINE_COMMAND]
    return run_yolod(*flags, program=program)


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def limited_server(request):
    flags = "--workers", request.param, "--timeout", 2, "--max-upload", "10MB"
    with run_limited_server(*flags) as server:
        yield server


def read_until_closed(connection):
    """Return what arrives before the server closes `connection`. Raises TimeoutError otherwise."""
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            data += chunk
    return data


def test_connection_that_stalls_in_any_phase_is_closed(limited_server):
    oversized_post = b"POST /v1/detect HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\nab"
    stalls = {
        b"": b"",
        b"\r\n": b"",
        b"GET /hea": b"",
        GET_HEALTH + b"GET /hea": b"HTTP/1.1 200",
        oversized_post: b"HTTP/1.1 413",
    }
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(limited_server)) for _ in stalls]
        for connection, data in zip(connections, stalls, strict=True):
            connection.sendall(data)
        assert [read_until_closed(item)[:12] for item in connections] == list(stalls.values())
    assert limited_server.get_metric("yolod_connections_closed_total", reason="read_timeout") == 5


def test_slowly_sent_headers_do_not_extend_the_deadline(limited_server):
    def is_closed():
        try:
            connection.sendall(b"a")
        except OSError:
            return True

    with connect(limited_server) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: ")
        assert wait_until(is_closed, 20)


def test_unread_response_is_counted_and_then_discarded(limited_server):
    noise = np.random.default_rng(0).integers(0, 256, (3000, 3000, 3), np.uint8)
    noise[:64, :64] = 0  # a valid control color
    image = encode_image(Image.fromarray(noise), quality=85)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", limited_server.port))
        headers = f"POST /v1/annotate HTTP/1.1\r\nHost: x\r\nContent-Length: {len(image)}\r\n\r\n"
        connection.sendall(headers.encode() + image)
        wait_until(lambda: limited_server.get_metric("yolod_unsent_response_bytes") > 1e5, 20)
        wait_until(lambda: limited_server.get_metric("yolod_unsent_response_bytes") == 0, 20)
    assert limited_server.get_metric("yolod_connections_closed_total", reason="write_timeout") == 1


@pytest.mark.parametrize(
    "headers", [b"a:b\r\n" * 1000, b"a:%b\r\n" % (b"b" * 70_000)], ids=["count", "size"]
)
def test_headers_over_a_limit_return_400(limited_server, headers):
    with connect(limited_server) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n" + headers + b"\r\n")
        assert read_status_code(connection) == 400


@pytest.mark.parametrize("worker_count", [1, 2])
def test_stalled_connections_are_evicted_below_the_descriptor_limit(worker_count):
    with run_limited_server("--workers", worker_count) as server, ExitStack() as stack:
        for _ in range(DESCRIPTOR_LIMIT * 3 // 2):
            stack.enter_context(connect(server))
            stack.enter_context(start_post(server, b"ab", length=999))
        # With the default --timeout of 30 s, only an eviction can make room this soon.
        assert httpx.get(f"{server.url}/healthz", timeout=15, trust_env=False).status_code == 200
        assert wait_until(lambda: post_control_image(server).status_code == 200, 5)
        assert server.get_metric("yolod_connections_closed_total", reason="connection_limit") > 400
        assert all(process.num_fds() < DESCRIPTOR_LIMIT for process in server.get_process_tree())
