"""Encoding frames with PyAV, as H.264 in an MP4 file that browsers play."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image, ImageOps

from model.files import OutputError, reserve_unused_path, write_atomically
from model.types import ImageArray
from service.cli.video import Frame

TIME_BASE = Fraction(1, 90_000)
# With B-frames, the MP4 muxer computes a wrong duration for a variable frame rate.
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}


class VideoWriter:
    """Encodes frames at their own timestamps. `open_video_writer` creates one."""

    def __init__(self, path: Path, container: OutputContainer) -> None:
        self.path, self._container = path, container
        self._stream: av.VideoStream | None = None
        self.frame_count = 0
        self._last_pts = -1
        self._durations: dict[int | None, int] = {}  # by PTS, of the frames in the encoder

    def write(self, frame: Frame) -> None:
        """Append `frame`, fitted to the size of the first. Raises OutputError if that fails."""
        # 4:2:0 chroma subsampling needs an even width and height.
        height, width = frame.pixels.shape[:2]
        pixels = np.pad(frame.pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        with self._convert_errors():
            stream = self._stream = self._stream or self._add_stream(pixels, frame.duration)
            size = stream.cctx.width, stream.cctx.height
            if pixels.shape[1::-1] != size:
                pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), size))
            yuv_frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            self._last_pts = max(round(frame.timestamp / TIME_BASE), self._last_pts + 1)
            self._durations[self._last_pts] = max(round(frame.duration / TIME_BASE), 1)
            yuv_frame.pts, yuv_frame.time_base = self._last_pts, TIME_BASE
            self._encode(yuv_frame)
        self.frame_count += 1

    def finish(self) -> None:
        """Flush the encoder and write the index. Raises OutputError if that fails."""
        with self._convert_errors():
            self._encode(None)
            self._container.close()

    def _add_stream(self, pixels: ImageArray, frame_duration: float) -> av.VideoStream:
        nominal_fps = 1 / max(Fraction(frame_duration).limit_denominator(90_000), TIME_BASE)
        stream = self._container.add_stream("libx264", nominal_fps, ENCODER_OPTIONS)
        context = stream.cctx
        context.height, context.width = pixels.shape[:2]
        context.pix_fmt = "yuv420p"
        stream.time_base = context.time_base = TIME_BASE
        context.colorspace, context.color_range = Colorspace.ITU709, ColorRange.MPEG
        context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        return stream

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame) if self._stream else ():
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise OutputError(f"cannot write {self.path}: {error.strerror}") from error


@contextmanager
def open_video_writer(path: Path) -> Iterator[VideoWriter]:
    """Yield a writer for `path`, or for its first unused numbered name.

    An OutputError deletes the video. After any other exception, such as the KeyboardInterrupt that
    ends a recording, the video is kept with the frames that were written.
    """
    interruption = None
    with reserve_unused_path(path) as output_path, write_atomically(output_path) as temporary_path:
        options = {"movflags": "+faststart"}  # playback can start before the download ends
        container = av.open(f"file:{temporary_path}", "w", "mp4", container_options=options)
        writer = VideoWriter(output_path, container)
        try:
            try:
                yield writer
            except BaseException as error:
                if isinstance(error, OutputError) or writer.frame_count == 0:
                    raise
                interruption = error
            writer.finish()
        finally:
            with suppress(av.FFmpegError):  # closing repeats the error of a failed write
                container.close()
    if interruption:
        raise interruption
