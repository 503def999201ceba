"""Following a network camera: the newest frame is returned, and a lost connection is reopened."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

import av
import numpy as np

from model.errors import YolodError
from service.cli.stream_connection import (
    TICKS_PER_SECOND,
    StreamPacket,
    receive_packets,
    validate_stream_url,
)
from service.cli.video import DEFAULT_FPS, Frame

TIMEOUT = 10  # seconds, to connect and for each read
FIRST_FRAME_TIMEOUT = 60  # seconds, for a stream that has data but no decodable keyframe
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.5, 30  # seconds
POLL_INTERVAL = 0.1  # seconds
MIN_FRAME_INTERVAL = 0.001  # seconds
MAX_BACKLOG_BYTES = 64 << 20


class StreamReader:
    """A `FrameReader` for the camera at `url`, which returns at most every `stride`th frame.

    A thread receives packets without decoding them, and each keyframe replaces those that are
    waiting. So even a consumer that cannot decode in real time is at most one keyframe behind.

    Args:
        url: An rtsp, rtsps, http or https URL. No message contains it.
        stride: The minimum difference between the indices of consecutive frames.
        warn: Called with a message for each lost connection and each failed attempt to reconnect.
        timeout: Seconds to connect, and for each read.
    """

    is_live = True
    frame_count: int | None = None

    def __init__(
        self, url: str, stride: int, warn: Callable[[str], None], timeout: float = TIMEOUT
    ) -> None:
        validate_stream_url(url)
        self._url, self._stride, self._warn, self._timeout = url, stride, warn, timeout
        self._condition, self._closed = threading.Condition(), threading.Event()
        self._backlog: list[StreamPacket] = []
        self._backlog_bytes = self._received_count = 0
        self._error = "no frame can be read from it"
        self._thread = threading.Thread(target=self._receive, name="stream", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Frame | None]:
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT
        previous: Frame | None = None
        while self._thread.is_alive() and (previous or time.monotonic() < deadline):
            packets, index = self._take_backlog(previous.index + self._stride if previous else 0)
            decoded = _decode_newest_frame(packets)
            if decoded is None:
                yield None
                continue
            source_time = (decoded.pts or 0) / TICKS_PER_SECOND
            if previous is None:
                start_time, timestamp, duration = source_time, 0.0, self._stride / DEFAULT_FPS
            else:
                duration = max(source_time - start_time - previous.timestamp, MIN_FRAME_INTERVAL)
                timestamp = previous.timestamp + duration
                duration *= self._stride / (index - previous.index)
            pixels = np.asarray(decoded.to_ndarray(format="rgb24"), np.uint8)
            previous = Frame(pixels, index, timestamp, duration)
            yield previous

    def raise_for_errors(self) -> None:
        raise YolodError(self._error)  # the iteration ends only if there was never a frame

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)  # enough to end an RTSP session; a stalled read ends at its timeout

    def _take_backlog(self, min_index: int) -> tuple[list[StreamPacket], int]:
        """Return the waiting packets and the last one's index, or none if it is below min_index."""
        with self._condition:
            if not self._condition.wait_for(
                lambda: self._backlog and self._received_count > min_index, POLL_INTERVAL
            ):
                return [], 0
            packets, self._backlog, self._backlog_bytes = self._backlog, [], 0
            return packets, self._received_count - 1

    def _receive(self) -> None:
        delay = MIN_RETRY_DELAY
        while not self._closed.is_set():
            start_time, start_count = time.monotonic(), self._received_count
            try:
                self._receive_connection()
                cause = "the camera ended the stream"
            except YolodError as error:
                cause = str(error)
            if not self._received_count:  # a wrong address or password, which no retry corrects
                self._error = cause
                return
            was_stable = time.monotonic() - start_time > self._timeout
            if was_stable and self._received_count > start_count:
                delay = MIN_RETRY_DELAY
            if not self._closed.is_set():
                self._warn(f"{cause}; reconnecting in {delay:g} s")
                self._closed.wait(delay)
            delay = min(2 * delay, MAX_RETRY_DELAY)

    def _receive_connection(self) -> None:
        with closing(receive_packets(self._url, self._timeout)) as packets:
            for item in packets:
                if self._closed.is_set():
                    return
                with self._condition:
                    if item.packet.is_keyframe:
                        self._backlog, self._backlog_bytes = [], 0
                    self._backlog_bytes += item.packet.size
                    if self._backlog_bytes > MAX_BACKLOG_BYTES:
                        self._backlog = []  # until a keyframe resets the count
                    else:
                        self._backlog.append(item)
                    self._received_count += 1
                    self._condition.notify()


def _decode_newest_frame(packets: list[StreamPacket]) -> av.VideoFrame | None:
    newest = None
    for item in packets:
        with suppress(av.FFmpegError):  # a live source drops a corrupt frame like any other
            for frame in item.decoder.decode(item.packet):
                newest = newest if frame.is_corrupt else frame
    return newest
