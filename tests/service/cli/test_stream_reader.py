import itertools
from contextlib import closing, contextmanager

import numpy as np
import pytest

from model.errors import YolodError
from tests.support.servers import wait_until

pytest.importorskip("av")  # GPU hosts lack it
from service.cli.stream_reader import StreamReader
from tests.support.streams import FPS, create_certificate, read_frame_number, run_camera


@pytest.fixture(params=["rtsp", "http"])
def camera(request):
    with run_camera(request.param) as server:
        yield server


@contextmanager
def open_frames(url, stride=1, timeout=10):
    """Yield the iterator of frames, and the list of warnings."""
    warnings = []
    with closing(StreamReader(url, stride, warnings.append, timeout)) as reader:
        yield filter(None, reader), warnings


def read_error(url, timeout=10):
    with (
        pytest.raises(YolodError) as error,
        closing(StreamReader(url, 1, print, timeout)) as reader,
    ):
        assert not any(reader)
        reader.raise_for_errors()
    return str(error.value)


def test_reader_drops_frames_that_arrive_while_consumer_is_busy(camera):
    with open_frames(camera.url) as (frames, warnings):
        first = next(frames)
        wait_until(lambda: camera.sent_count > read_frame_number(first.pixels) + 45)
        second = next(frames)
    skipped_count = read_frame_number(second.pixels) - read_frame_number(first.pixels)
    assert second.index - first.index == skipped_count > 30
    assert (first.timestamp, warnings) == (0, [])
    assert second.timestamp > 0.8 * skipped_count / FPS


def test_reader_applies_stride(camera):
    with open_frames(camera.url, stride=7) as (frames, _):
        numbers = [read_frame_number(frame.pixels) for frame in itertools.islice(frames, 4)]
    assert np.diff(numbers).min() >= 7


def test_rtsp_timestamps_follow_camera_clock():
    with run_camera("rtsp") as camera, open_frames(camera.url, stride=3) as (frames, _):
        _, first, second = itertools.islice(frames, 3)
    expected = (second.index - first.index) / FPS
    assert second.timestamp - first.timestamp == pytest.approx(expected, abs=1e-4)


def test_reader_reconnects_with_backoff_and_keeps_outage_in_timestamps(camera):
    with open_frames(camera.url) as (frames, warnings):
        first = next(frames)
        camera.mode = "disconnect"
        wait_until(lambda: len(warnings) == 2)
        camera.mode, sent_count = "stream", camera.sent_count
        frame = next(frame for frame in frames if read_frame_number(frame.pixels) >= sent_count)
    assert [warning.rpartition("; ")[2] for warning in warnings] == [
        "reconnecting in 0.5 s",
        "reconnecting in 1 s",
    ]
    assert frame.timestamp > 1.4
    assert frame.index > first.index


def test_reader_reconnects_after_read_timeout(camera):
    with open_frames(camera.url, timeout=1) as (frames, warnings):
        next(frames)
        camera.mode = "stall"
        wait_until(lambda: warnings)
        camera.mode, sent_count = "stream", camera.sent_count
        assert any(read_frame_number(frame.pixels) >= sent_count for frame in frames)
    assert warnings[0] == "the camera sent no data for 1 s; reconnecting in 0.5 s"


def test_reader_fails_if_first_connection_has_no_data(camera):
    camera.mode = "stall"
    assert read_error(camera.url, timeout=0.3) == "the camera sent no data for 0.3 s"


def test_reader_fails_on_wrong_password(camera):
    error = read_error(camera.url.replace("s3cr", "wrong"))
    assert "401 Unauthorized" in error
    assert "wrong" not in error


def test_reader_rejects_response_that_is_not_mjpeg():
    with run_camera("http") as camera:
        camera.mode = "html"
        assert "not a valid MJPEG" in read_error(camera.url)


@pytest.mark.parametrize("scheme", ["rtsps", "https"])
def test_reader_verifies_tls_certificate(scheme, tmp_path, monkeypatch):
    for host in "other.invalid", "localhost":
        certificate_path = create_certificate(tmp_path, host)
        with run_camera(scheme, certificate_path) as camera:
            assert "SSL_CERT_FILE" in read_error(camera.url)
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
            if host == "localhost":
                with open_frames(camera.url) as (frames, _):
                    assert next(frames).pixels.shape == (64, 192, 3)
            else:
                assert "SSL_CERT_FILE" in read_error(camera.url)
                assert "SSL_CERT_FILE" in read_error(camera.url.replace("localhost", "127.0.0.1"))
