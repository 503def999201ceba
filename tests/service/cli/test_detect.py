import asyncio
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from service.cli.detect import DetectCommand
from service.cli.video import CameraReader
from service.inference.in_process import create_command_client
from service.settings import DetectSettings
from tests.support.http import assert_detections_close, detect
from tests.support.images import ASTRONAUT, ASTRONAUT_JPEG, CAT, CAT_JPEG, mean_absolute_error


@pytest.fixture
def run_detect(run_cli):
    def run(*arguments):
        error, output = run_cli("detect", *arguments)
        return error, [json.loads(line) for line in output.splitlines()]

    return run


def test_directory_gives_the_server_results_and_continues_after_a_bad_file(
    run_detect, server, tmp_path
):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    files = {
        "a.JPG": ASTRONAUT_JPEG,
        "b.png": b"no",
        "sub/c.jpg": CAT_JPEG,
        "._a.jpg": b"",
        "d.txt": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    error, lines = run_detect(tmp_path, tmp_path / "absent.jpg")
    assert error == "yolod: 2 of the inputs failed"
    names = [line["source"].removeprefix(f"{tmp_path}/") for line in lines]
    assert names == ["a.JPG", "b.png", "sub/c.jpg", "absent.jpg"]
    assert_detections_close(lines[0], detect(server, ASTRONAUT_JPEG))
    assert_detections_close(lines[2], detect(server))
    assert "not an image" in lines[1]["error"]
    assert "No such file" in lines[3]["error"]


def test_save_overwrites_no_file(run_detect, tmp_path):
    (tmp_path / "a.jpg").write_bytes(CAT_JPEG)
    CAT.save(tmp_path / "a.png")
    for _ in range(2):  # the second run must not read what the first one saved
        assert len(run_detect(tmp_path, "--save", tmp_path / "out")[1]) == 2
    error, lines = run_detect(tmp_path / "a.jpg", tmp_path / "a.png", "--save", tmp_path)
    assert error is None
    assert [line["saved"] for line in lines] == [f"{tmp_path}/a-2.jpg", f"{tmp_path}/a-3.jpg"]
    assert (tmp_path / "a.jpg").read_bytes() == CAT_JPEG
    assert mean_absolute_error(cv2.imread(lines[1]["saved"])[..., ::-1], CAT) > 1


@pytest.fixture
def videos():
    return pytest.importorskip("tests.support.videos")  # GPU hosts lack PyAV


@pytest.fixture
def video(videos, tmp_path):
    images = [ASTRONAUT] * 3 + [CAT.resize((448, 298)).crop((0, 0, 448, 448))] * 3
    frames = [np.asarray(image.resize((448, 448))) for image in images]
    return videos.write_video(tmp_path / "clip.mp4", frames, fps=12)


def test_video_gives_a_line_per_frame_and_an_annotated_copy(run_detect, video, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    error, (broken, *lines) = run_detect(
        tmp_path / "broken.mp4",
        video,
        "--save",
        tmp_path,
        "--classes",
        "person",
        "--confidence",
        0.4,
    )
    assert (error, broken["error"]) == (
        "yolod: 1 of the inputs failed",
        "the video is corrupt, truncated or in an unsupported format",
    )
    assert [(line["frame"], bool(line["detections"])) for line in lines] == [
        (n, n < 3) for n in range(6)
    ]
    saved = cv2.VideoCapture(tmp_path / "clip-2.mp4")
    assert (saved.get(cv2.CAP_PROP_FPS), saved.get(cv2.CAP_PROP_FRAME_COUNT)) == (12, 6)


def test_frame_stride_keeps_timestamps_and_saved_duration(run_detect, videos, tmp_path):
    milliseconds = [0, 40, 80, 500, 540, 900, 1000, 1040]
    path = videos.write_video(tmp_path / "a.mp4", videos.make_frames(8), milliseconds=milliseconds)
    _, lines = run_detect(path, "--frame-stride", 3, "--save", tmp_path)
    assert [(line["frame"], line["timestamp"]) for line in lines] == [(0, 0), (3, 0.5), (6, 1)]
    with videos.av.open(lines[0]["saved"]) as actual, videos.av.open(path) as expected:
        assert [frame.time for frame in actual.decode()] == [0, 0.5, 1]
        assert actual.duration == pytest.approx(expected.duration, abs=1000)  # microseconds


def test_corrupt_video_gives_readable_frames_then_an_error(run_detect, videos, tmp_path):
    path = videos.write_video(tmp_path / "a.mp4", videos.make_frames(10), codec="mpeg4")
    offset, size = videos.list_packet_ranges(path)[4]
    videos.overwrite_bytes(path, offset, bytes(size))
    error, (*lines, last_line) = run_detect(path, "--save", tmp_path / "out")
    assert error == "yolod: 1 of the inputs failed"
    assert [line["frame"] for line in lines] == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert "1 of 10 frames cannot be decoded, starting at frame 4" in last_line["error"]
    assert len(videos.list_packet_ranges(lines[0]["saved"])) == 9


def test_source_type_is_recognized_by_content(run_detect, videos, tmp_path):
    videos.write_video(tmp_path / "raw", videos.make_frames(3), format="h264")
    (tmp_path / "image").write_bytes(CAT_JPEG)
    (tmp_path / "notes.txt").write_text("FFmpeg can render a text file as a video.\n" * 100)
    _, lines = run_detect(*(tmp_path / name for name in ("raw", "image", "notes.txt")))
    assert [line.get("frame") for line in lines] == [0, 1, 2, None, None]
    assert lines[3]["detections"][0]["label"] == "cat"
    assert "not an image" in lines[4]["error"]


def test_detect_imports_no_video_library_for_an_image(tmp_path):
    (tmp_path / "a.jpg").write_bytes(CAT_JPEG)
    script = "import sys, service.cli.main as cli; cli.main(); sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "detect", tmp_path / "a.jpg"], check=True)


def test_missing_camera_is_reported_as_a_failed_input(run_detect):
    error, lines = run_detect("camera:999")
    assert error == "yolod: 1 of the inputs failed"
    assert lines == [{"source": "camera:999", "error": "no frame can be read from it"}]


def test_camera_gives_ordered_frames_then_an_error_when_it_stops(video, capsys):
    settings = DetectSettings(sources=["camera:1"], save=video.parent, frame_stride=2)

    def open_camera(source, stride):
        return CameraReader(video, stride)  # OpenCV opens a file in the same way

    asyncio.run(DetectCommand(create_command_client(settings), settings, None, open_camera).run())
    *lines, last_line = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["source"], line["frame"]) for line in lines] == [
        ("camera:1", n) for n in (0, 2, 4)
    ]
    assert last_line == {"source": "camera:1", "error": "the camera stopped sending frames"}
    assert cv2.VideoCapture(video.with_name("camera1.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
