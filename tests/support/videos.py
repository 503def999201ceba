"""Synthetic videos."""

from fractions import Fraction

import av
import numpy as np


def make_frames(count, width=64, height=48):
    """A textured image that scrolls, so that every packet has some content."""
    rows, columns = np.mgrid[:height, :width]
    phases = [(rows + index) / 5 + np.sin((columns + 3 * index) / 4) for index in range(count)]
    return [(128 + 90 * np.sin(phase[..., None] + [0, 1, 2])).astype(np.uint8) for phase in phases]


def write_video(
    path, frames, *, fps=25, milliseconds=None, codec="libx264", rotation=None, **open_arguments
):
    """`milliseconds` are the timestamps. `rotation` is (counterclockwise degrees, mirrored)."""
    with av.open(f"file:{path}", "w", **open_arguments) as container:
        stream = container.add_stream(codec, fps)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = "yuv444p" if stream.cctx.width % 2 else "yuv420p"
        if codec == "libx265":
            stream.cctx.options = {"x265-params": "log-level=none"}
        if milliseconds:
            stream.cctx.time_base = Fraction(1, 1000)
            stream.cctx.max_b_frames = 0
        if rotation:
            stream.set_display_rotation(rotation[0], hflip=rotation[1])
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def list_packet_ranges(path):
    """Return the (offset, size) of each packet."""
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def overwrite_bytes(path, offset, replacement):
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(replacement)
