import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from model.errors import YolodError

pytest.importorskip("av")  # GPU hosts lack it
from service.cli.video_reader import VideoFileReader, has_video_stream
from tests.support.videos import list_packet_ranges, make_frames, overwrite_bytes, write_video

FRAMES = make_frames(20)
FORMATS = {
    "a.mp4": {"options": {"movflags": "faststart"}},
    "fragmented.mp4": {"options": {"movflags": "empty_moov"}},
    "hevc.mp4": {"codec": "libx265", "options": {"movflags": "faststart"}},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4"},
    "a.flv": {},
}
OTHER_FORMATS = {
    "h264.avi": {},
    "a.ts": {},
    "a.h264": {},
    "a.mpg": {"codec": "mpeg2video"},
    "a.wmv": {"codec": "wmv2"},
}


def read_video(path):
    """Return the frames, and the error message or None."""
    with closing(VideoFileReader(path)) as reader:
        frames = list(reader)
        try:
            reader.raise_for_errors()
        except YolodError as error:
            return frames, str(error)
    return frames, None


@pytest.mark.parametrize(("name", "options"), (FORMATS | OTHER_FORMATS).items())
def test_reader_returns_every_frame_with_its_timestamp(tmp_path, name, options):
    path = write_video(tmp_path / name, FRAMES, **options).rename(tmp_path / "no-suffix")
    frames, error = read_video(path)
    assert error is None
    assert [frame.index for frame in frames] == list(range(20))
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(20) / 25)
    assert np.abs(frames[7].pixels.astype(int) - FRAMES[7]).mean() < 15


@pytest.mark.parametrize("name", ["a.mp4", "hevc.mp4", "a.avi"])
def test_reader_skips_and_reports_corrupt_frame(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **FORMATS[name])
    offset, size = list_packet_ranges(path)[-2]
    overwrite_bytes(path, offset, b"\xff" * size)
    frames, error = read_video(path)
    (missing_index,) = set(range(20)) - {frame.index for frame in frames}
    assert error.endswith(f"1 of 20 frames cannot be decoded, starting at frame {missing_index}")
    assert [frame.timestamp for frame in frames] == pytest.approx([f.index / 25 for f in frames])


@pytest.mark.parametrize("name", FORMATS)
def test_reader_reports_zeroed_range(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **FORMATS[name])
    ranges = list_packet_ranges(path)
    overwrite_bytes(path, ranges[8][0] - 8, bytes(ranges[11][0] - ranges[8][0]))
    frames, error = read_video(path)
    assert 0 < len(frames) < 20
    assert "corrupt or truncated" in error


@pytest.mark.parametrize(
    ("name", "packet_fraction"),
    # An FLV file that ends between two packets is valid.
    [(name, 0.9) for name in FORMATS] + [(name, 0) for name in FORMATS if name != "a.flv"],
)
def test_reader_reports_truncation(tmp_path, name, packet_fraction):
    path = write_video(tmp_path / name, FRAMES, **FORMATS[name])
    offset, size = list_packet_ranges(path)[15]
    path.write_bytes(path.read_bytes()[: offset + int(size * packet_fraction)])
    frames, error = read_video(path)
    assert 15 <= len(frames) <= 16
    assert "corrupt or truncated" in error


def test_reader_accepts_avi_that_ends_with_empty_frames(tmp_path):
    path = write_video(tmp_path / "a.avi", FRAMES[:3], codec="mpeg4", milliseconds=[0, 40, 80])
    frames, error = read_video(path)
    assert (len(frames), error) == (3, None)
    with closing(VideoFileReader(path)) as reader:
        assert reader.frame_count > 81


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_reader_applies_display_matrix(tmp_path, degrees, is_mirrored):
    path = write_video(tmp_path / "a.mp4", FRAMES[:2], rotation=(degrees, is_mirrored))
    expected = np.rot90(FRAMES[1], degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.abs(read_video(path)[0][1].pixels.astype(int) - expected).mean() < 10


def test_reader_continues_timestamps_of_concatenated_streams(tmp_path):
    path = write_video(tmp_path / "a.ts", FRAMES[:5])
    path.write_bytes(path.read_bytes() * 2)
    frames, _ = read_video(path)
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("name", ["pipe:0", "concat:a|b", "file:a.mp4", "%d.mp4", "\udcff.mp4"])
def test_reader_treats_name_as_file_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "source.mp4", FRAMES[:2]).rename(name)
    assert len(read_video(Path(name))[0]) == 2


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"),
        ("a.mp4", "ffconcat version 1.0\nfile {}\n"),
    ],
)
def test_reader_opens_no_playlist_entry(tmp_path, name, template):
    write_video(tmp_path / "segment.ts", FRAMES)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for entry in "segment.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/segment.ts":
            (tmp_path / name).write_text(template.format(entry))
            assert not has_video_stream(tmp_path / name)
        with pytest.raises(BlockingIOError):
            listener.accept()
