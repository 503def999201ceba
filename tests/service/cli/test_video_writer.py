from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")  # GPU hosts lack it
from service.cli.video import Frame  # noqa: E402
from service.cli.video_reader import VideoFileReader  # noqa: E402
from service.cli.video_writer import open_video_writer  # noqa: E402
from tests.support.videos import make_frames, write_video  # noqa: E402


def read_frames(path):
    with closing(VideoFileReader(path)) as reader:
        frames = list(reader)
        reader.raise_for_errors()
    return frames


def copy_video(source):
    with open_video_writer(source.with_name("copy.mp4")) as writer:
        for frame in read_frames(source):
            writer.write(frame)
    return writer.path


@pytest.mark.parametrize(
    "timing",
    [
        {"fps": Fraction(2_110_007, 10_000)},
        {"fps": Fraction(30_000, 1001)},
        {"fps": Fraction(1, 10)},
        {"milliseconds": [0, 40, 80, 1000, 1010, 3000]},
    ],
)
def test_writer_preserves_timestamps_and_duration(tmp_path, timing):
    source = write_video(tmp_path / "a.mov", make_frames(6), **timing)
    copy = copy_video(source)
    actual, expected = ([f.timestamp for f in read_frames(path)] for path in (copy, source))
    assert actual == pytest.approx(expected, abs=1e-4)
    with av.open(copy) as actual, av.open(source) as expected:
        assert actual.duration == pytest.approx(expected.duration, abs=1000)  # microseconds


def test_writer_saves_odd_size_in_browser_format_with_same_colors(tmp_path):
    pixels = np.full((47, 63, 3), (200, 30, 60), np.uint8)
    copy = copy_video(write_video(tmp_path / "a.mkv", [pixels] * 2))
    with av.open(copy) as container:
        context = container.streams.video[0].cctx
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
        assert (context.width, context.height) == (64, 48)
    assert copy.read_bytes().index(b"moov") < copy.read_bytes().index(b"mdat")
    assert np.abs(read_frames(copy)[1].pixels - pixels[0, 0].astype(int)).max() <= 5


def test_writer_letterboxes_frames_after_size_change(tmp_path):
    source = write_video(tmp_path / "a.h264", make_frames(3))
    portrait = write_video(tmp_path / "b.h264", [np.full((96, 32, 3), 255, np.uint8)] * 3)
    source.write_bytes(source.read_bytes() + portrait.read_bytes())
    assert read_frames(source)[-1].pixels.shape == (96, 32, 3)
    frames = read_frames(copy_video(source))
    assert [frame.pixels.shape for frame in frames] == [(48, 64, 3)] * 6
    assert (frames[-1].pixels[24].mean(axis=1) > 128).sum() == 16


def test_writer_keeps_recording_after_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_video_writer(tmp_path / "a.mp4") as writer:
        for index, pixels in enumerate(make_frames(3)):
            writer.write(Frame(pixels, index, index / 10, 0.1))
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [tmp_path / "a.mp4"]
    assert len(read_frames(tmp_path / "a.mp4")) == 3
