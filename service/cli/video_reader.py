"""Decoding video files with PyAV, with an error for any part that is lost."""

import heapq
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import av.logging
import numpy as np
from av.stream import Disposition

from model.errors import YolodError
from model.types import ImageArray
from service.cli.video import DEFAULT_FPS, Frame

# Only self-contained formats: a playlist (hls, dash, concat, sdp) would open other files or URLs.
DEMUXERS = (
    "asf,av1,avi,dhav,dv,flv,h263,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,"
    "mpegvideo,mpjpeg,mxf,nut,obu,ogg,rm,vc1,vvc,wtv,yuv4mpegpipe"
)
MATROSKA_DEMUXER = "matroska,webm"
UNKNOWN_RIFF_SIZE = 0xFFFFFFFF  # in an AVI file that was written to a pipe

# The Matroska demuxer skips invalid data and reports that only in its log, which is off by default.
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)
logging.getLogger("libav").setLevel(logging.CRITICAL + 1)


class TimedFrame(NamedTuple):
    """A `Frame` before its conversion to RGB."""

    decoded: av.VideoFrame
    frame_index: int
    timestamp: float
    duration: float


def has_video_stream(path: Path) -> bool:
    """Return whether the contents of `path` are a video in a supported format."""
    try:
        VideoFileReader(path).close()
    except YolodError:
        return False
    return True


class VideoFileReader:
    """A `FrameReader` for every `stride`th frame of the first video stream of the file `path`.

    Raises:
        YolodError: The file is unreadable, or has no video stream that can be decoded.
    """

    is_live = False

    def __init__(self, path: Path, stride: int = 1) -> None:
        self._path, self._stride = path, stride
        self._container_error: str | None = None
        self._corrupt_indices: list[int] = []
        self._decoded_count = 0
        options = {"protocol_whitelist": "file", "format_whitelist": DEMUXERS}
        try:
            with self._capture_demuxer_errors():
                self._container = av.open(f"file:{path}", "r", container_options=options)
        except OSError as error:
            raise YolodError(error.strerror) from error
        except av.FFmpegError as error:
            raise YolodError(
                "the video is corrupt, truncated or in an unsupported format"
            ) from error
        streams = [
            stream
            for stream in self._container.streams.video
            if stream.cctx and not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            self.close()
            raise YolodError("the file has no video stream in a supported codec")
        self._stream = streams[0]
        self.frame_count = self._stream.frames or None
        # Without these, some decoders hide errors, or attribute them to a later packet.
        self._stream.cctx.thread_count = 1
        self._stream.cctx.options["err_detect"] = "crccheck+explode"

    def __iter__(self) -> Iterator[Frame]:
        selected: Frame | None = None  # held until the skipped frames have extended its duration
        display_matrix = None
        for decoded, index, timestamp, duration in self._read_timed_frames():
            display_matrix = display_matrix or _read_display_matrix(decoded)
            if index % self._stride == 0:
                if selected:
                    yield selected
                pixels = np.asarray(decoded.to_ndarray(format="rgb24"), np.uint8)
                selected = Frame(_orient_pixels(pixels, display_matrix), index, timestamp, duration)
            elif selected:
                selected = replace(selected, duration=timestamp + duration - selected.timestamp)
        if selected:
            yield selected

    def _read_timed_frames(self) -> Iterator[TimedFrame]:
        default_duration = 1 / float(self._stream.guessed_rate or DEFAULT_FPS)
        time_base = float(self._stream.time_base or 0)
        previous: TimedFrame | None = None
        for index, decoded in enumerate(self._decode_frames()):
            if decoded is None:
                self._corrupt_indices.append(index)
                continue
            # AVI stores no PTS, and FFmpeg's estimates are out of order with B-frames.
            ticks = decoded.dts if self._container.format.name == "avi" else decoded.pts
            source_time = None if ticks is None else ticks * time_base
            if previous is None:
                timestamp, offset = 0.0, -(source_time or 0)
            elif source_time is not None and source_time + offset > previous.timestamp:
                timestamp = source_time + offset
            else:  # a raw stream has no timestamps, and concatenated streams restart theirs
                timestamp = previous.timestamp + previous.duration * (index - previous.frame_index)
                offset = offset if source_time is None else timestamp - source_time
            duration = max(0, decoded.duration or 0) * time_base or default_duration
            previous = TimedFrame(decoded, index, timestamp, duration)
            self._decoded_count += 1
            yield previous

    def raise_for_errors(self) -> None:
        causes = [self._container_error] if self._container_error else []
        if indices := self._corrupt_indices:
            causes.append(
                f"{len(indices)} of {len(indices) + self._decoded_count} frames cannot be "
                f"decoded, starting at frame {indices[0]}"
            )
        if causes:
            raise YolodError(f"the video is corrupt or truncated: {'; '.join(causes)}")
        if not self._decoded_count:
            raise YolodError("no frame can be read from it")

    def close(self) -> None:
        self._container.close()

    def _decode_frames(self) -> Iterator[av.VideoFrame | None]:
        """Yield the frames in presentation order, with None for each corrupt one."""
        failed_pts: list[int] = []  # a heap, since packets arrive in decoding order
        for packet in self._read_packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                if packet is None or packet.pts is None:
                    yield None
                else:
                    heapq.heappush(failed_pts, packet.pts)
                continue
            for frame in frames:
                is_corrupt = frame.is_corrupt
                while failed_pts and frame.pts is not None and failed_pts[0] <= frame.pts:
                    if heapq.heappop(failed_pts) == frame.pts:
                        is_corrupt = True  # the decoder returned the part that it had decoded
                    else:
                        yield None
                yield None if is_corrupt else frame
        yield from [None] * len(failed_pts)

    def _read_packets(self) -> Iterator[av.Packet[av.VideoStream] | None]:
        """Yield the stream's packets, then None, which flushes the decoder."""
        packets, packet_count = self._container.demux(self._stream), 0
        try:
            while True:
                with self._capture_demuxer_errors():
                    packet = next(packets, None)
                if packet is None:
                    break
                if packet.is_corrupt:
                    self._container_error = "a packet is incomplete"
                if packet.size:
                    packet_count += 1
                    yield packet
        except av.FFmpegError as error:
            self._container_error = f"reading stopped early ({error.strerror})"
        if self._is_truncated():
            self._container_error = "the file ends before its last frame"
        elif self._container.format.name == "avi":  # its demuxer skips invalid chunks silently
            indexed_count = sum(entry.size > 0 for entry in self._stream.index_entries)
            if packet_count < indexed_count:
                self._container_error = f"found {packet_count} of {indexed_count} indexed packets"
        yield None

    def _is_truncated(self) -> bool:
        """Return whether the container declares data beyond the end of the file."""
        if self._container.format.name == "avi":  # its index is at the end, and is lost first
            return _is_riff_truncated(self._path)
        entries, file_size = self._stream.index_entries, self._container.size
        return file_size is not None and any(e.pos + e.size > file_size for e in entries)

    @contextmanager
    def _capture_demuxer_errors(self) -> Iterator[None]:
        with av.logging.Capture() as records:
            yield
        for _, component, message in records:
            if component == MATROSKA_DEMUXER:
                self._container_error = message.strip()


def _is_riff_truncated(path: Path) -> bool:
    """Return whether the last of the RIFF chunks in `path` is shorter than its declared size."""
    with path.open("rb") as file:
        while (header := file.read(8)).startswith(b"RIFF"):
            size = int.from_bytes(header[4:], "little")
            if size == UNKNOWN_RIFF_SIZE:
                return False
            file.seek(size, os.SEEK_CUR)
        return file.tell() > path.stat().st_size


def _read_display_matrix(frame: av.VideoFrame) -> list[int]:
    """Return (a, b, c, d), which display the pixel at (x, y) at (a x + c y, b x + d y)."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return [1, 0, 0, 1]
    return [int(value) for value in np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]]]


def _orient_pixels(pixels: ImageArray, display_matrix: list[int]) -> ImageArray:
    """Apply the mirroring of `display_matrix`, and its rotation to the nearest 90 degrees."""
    x_scale, y_from_x, x_from_y, y_scale = display_matrix
    if abs(y_from_x) > abs(x_scale):
        pixels, x_scale, y_scale = pixels.swapaxes(0, 1), x_from_y, y_from_x
    return np.ascontiguousarray(pixels[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1])
