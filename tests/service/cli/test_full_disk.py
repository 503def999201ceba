"""A failed write gives one error, leaves no partial file and changes no existing file."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from model import checkpoint
from model.datasets import load_dataset
from model.datasets.writer import DatasetImage, open_dataset_writer
from model.files import OutputError
from model.training.plots import plot_training_curves
from model.training.state import TrainingState
from model.types import Detections
from tests.support import darknet_files
from tests.support.images import CAT, CAT_JPEG, LABELED_IMAGES, write_voc
from tests.support.training import use_single_thread


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def assert_write_fails(run_cli, output_directory):
    def run(name, *arguments, max_bytes=100):
        expected = read_files(output_directory)
        with use_single_thread(), limit_file_size(max_bytes):
            error, _ = run_cli(*arguments)
        assert error == f"yolod: cannot write {output_directory / name}: File too large"
        assert read_files(output_directory) == expected

    return run


def test_detect_stops_at_unwritable_image(assert_write_fails, output_directory):
    path = output_directory / "a.jpg"
    path.write_bytes(CAT_JPEG)
    assert_write_fails("a-2.jpg", "detect", path, "--engine", "eager", "--save", output_directory)


def test_detect_stops_at_unwritable_video(assert_write_fails, output_directory):
    videos = pytest.importorskip("tests.support.videos")
    path = videos.write_video(output_directory / "a.mp4", videos.make_frames(2))
    assert_write_fails("a-2.mp4", "detect", path, "--engine", "eager", "--save", output_directory)


@pytest.mark.parametrize(
    ("dataset_format", "name"), [("coco", "annotations/instances_default.json"), ("yolo", "")]
)
def test_dataset_writer_keeps_valid_dataset_after_failed_write(tmp_path, dataset_format, name):
    directory = tmp_path / "out"
    detections = Detections(np.array([[1, 2, 30, 40]]), np.array([0]), np.ones(1), np.ones((1, 1)))
    with (
        limit_file_size(len(CAT_JPEG)),
        pytest.raises(OutputError, match=r"images/b\.jpg: File too large"),
        open_dataset_writer(directory, dataset_format, ["cat"], None, "pets") as writer,
    ):
        for stem, data in ("a", CAT_JPEG), ("b", CAT_JPEG + bytes(1)):
            writer.add_image(Path(stem), DatasetImage(data, ".jpg"), CAT.size, detections)
    (image_directory,) = directory.glob("**/images")
    assert read_files(image_directory) == {"a.jpg": CAT_JPEG}
    assert [item.labels for item in load_dataset([directory / name], "train").samples] == [("cat",)]


@pytest.mark.parametrize("written_fraction", [0.9999, 0.98, 0.9, 0.1])
def test_video_writer_reports_failure_at_any_offset(output_directory, written_fraction):
    videos = pytest.importorskip("tests.support.videos")
    from service.cli.video import Frame
    from service.cli.video_writer import open_video_writer

    def write_video(name):
        with open_video_writer(output_directory / name) as writer:
            for index, pixels in enumerate(videos.make_frames(40, 160, 120)):
                writer.write(Frame(pixels, index, index / 10, 0.1))
        return writer.path

    path = write_video("complete.mp4")
    with limit_file_size(int(path.stat().st_size * written_fraction)), pytest.raises(OutputError):
        write_video("partial.mp4")
    assert list(output_directory.iterdir()) == [path]


def test_detect_reports_unwritable_standard_output(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "a.jpg").write_bytes(CAT_JPEG)
    command = [sys.executable, "-m", "service", "detect", tmp_path / "a.jpg"]
    with open("/dev/full", "w") as stdout:  # noqa: PTH123
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 1
    assert process.stderr == "yolod: cannot write the standard output: No space left on device\n"


@pytest.mark.parametrize(("flag", "name"), [("--json-file", "a.json"), ("--plot", "a.png")])
def test_eval_keeps_previous_output(assert_write_fails, output_directory, tmp_path, flag, name):
    (output_directory / name).write_text("previous")
    options = "--engine", "eager", "--overwrite", flag, output_directory / name
    assert_write_fails(name, "eval", write_voc(tmp_path / "voc", LABELED_IMAGES), *options)


def test_import_and_export_keep_previous_output(assert_write_fails, output_directory, tmp_path):
    cfg, weights, names = paths = darknet_files.write(tmp_path, next(iter(darknet_files.NETWORKS)))
    path = output_directory / "model"
    checkpoint.save(darknet_files.load_darknet(paths), path)
    options = "--out", path, "--overwrite"
    assert_write_fails("model", "import", cfg, weights, "--names", names, *options)
    assert_write_fails("model", "export", "--model", path, *options)


def test_train_reports_unwritable_resume_file(assert_write_fails, output_directory, tmp_path):
    split_path = write_voc(tmp_path / "voc", LABELED_IMAGES)
    options = "--size", 64, "--epochs", 1, "--freeze", 5, "--out", output_directory / "pets"
    assert_write_fails("pets.resume", "train", split_path, *options, max_bytes=2_000_000)


def test_training_outputs_keep_previous_file(output_directory):
    state, path = TrainingState({}, {}, loss_history=[[0, 2], [1, 1]]), output_directory / "a"
    path.write_text("previous")
    for write in state.save, lambda path: plot_training_curves(state, path):
        with limit_file_size(100), pytest.raises(OutputError, match="File too large"):
            write(path)
    assert read_files(output_directory) == {"a": b"previous"}
