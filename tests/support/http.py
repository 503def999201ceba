"""Requests to a running server, and assertions on its responses."""

import socket

import numpy as np
import pytest

from tests.support.fake_engine import BLOCKING_MESSAGE, make_control_image
from tests.support.images import CAT_JPEG
from tests.support.servers import wait_until

API_KEY = "correct-horse-battery"


def detect(server, image=CAT_JPEG, **options):
    return server.http.post("/v1/detect", content=image, params=options).raise_for_status().json()


def get_box_array(detection):
    return np.float32([[detection["box"][key] for key in ("x1", "y1", "x2", "y2")]])


def assert_detections_close(actual, expected):
    """Results are equal on a CPU; a GPU's rounding may depend on the batch size."""
    for detection, reference in zip(actual["detections"], expected["detections"], strict=True):
        assert detection["label"] == reference["label"]
        assert detection["score"] == pytest.approx(reference["score"], abs=5e-3)
        assert get_box_array(detection) == pytest.approx(get_box_array(reference), abs=1)


def post_control_image(server, *args, **kwargs):
    return server.http.post("/v1/detect", content=make_control_image(*args, **kwargs))


def get_marker(response):
    return response.json()["detections"][0]["box"]["x2"]


def start_blocking_request(server, executor, *args, **kwargs):
    """Post a control image from `executor`, and return its future once the fake engine runs it."""

    def count_blocking_images():
        return server.log_path.read_text().count(BLOCKING_MESSAGE)

    initial_count = count_blocking_images()
    future = executor.submit(post_control_image, server, *args, **kwargs)
    wait_until(lambda: count_blocking_images() > initial_count, 30)
    return future


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def start_post(server, body, length=None, route="/v1/detect"):
    """Send `body` on a new connection with a Content-Length of `length`, and return the socket."""
    connection = connect(server)
    headers = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(headers.encode() + body)
    return connection


def read_status_code(connection):
    return int(connection.recv(4096).split()[1])
