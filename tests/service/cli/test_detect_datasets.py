"""`yolod detect --format`: the dataset readers return the detections that were printed."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from model.datasets import load_dataset
from tests.support.images import (
    ASTRONAUT,
    ASTRONAUT_JPEG,
    CAT,
    CAT_JPEG,
    encode_image,
    mean_absolute_error,
)

DATASET_PATHS = {"coco": "annotations/instances_default.json", "yolo": "data.yaml"}


@pytest.fixture(params=DATASET_PATHS)
def label_sources(request, run_cli, tmp_path):
    """Write a dataset, check it against the printed lines, and return it and the error."""

    def run(*arguments):
        directory = tmp_path / "dataset"
        error, output = run_cli(
            "detect", *arguments, "--save", directory, "--format", request.param
        )
        lines = [line for line in map(json.loads, output.splitlines()) if "error" not in line]
        path = directory / DATASET_PATHS[request.param]
        assert "model-labeled" in path.read_text()
        dataset = load_dataset([path], "train")
        assert dataset.warnings == []
        lines.sort(key=lambda line: line["saved"])
        dataset.samples.sort(key=lambda sample: str(sample.image_path))
        for sample, line in zip(dataset.samples, lines, strict=True):
            assert str(sample.image_path) == line["saved"]
            assert sample.size == (line["width"], line["height"])
            assert list(sample.labels) == [item["label"] for item in line["detections"]]
            boxes = np.reshape([[*item["box"].values()] for item in line["detections"]], (-1, 4))
            np.testing.assert_allclose(sample.boxes, boxes, atol=0.01)
        return dataset, error

    return run


def encode_rotated_cat(image_format, orientation, transposition):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(CAT.transpose(transposition), image_format, exif=exif)


def test_images_round_trip(label_sources, tmp_path):
    files = {
        "a.jpg": ASTRONAUT_JPEG,
        "a.png": encode_rotated_cat("PNG", 3, Image.Transpose.ROTATE_180),
        "classes.jpg": encode_rotated_cat("JPEG", 6, Image.Transpose.ROTATE_90),
        "corrupt.jpg": CAT_JPEG[:2000],
        "empty \\\n\udcff.bmp": encode_image(Image.new("RGB", (64, 48)), "BMP"),
        "test/A.webp": encode_image(CAT, "WEBP"),
        "test_a.jpg": CAT_JPEG,
        "val/a.jpg": CAT_JPEG,
    }
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    dataset, error = label_sources(tmp_path / "in")
    assert error == "yolod: 1 of the inputs failed"
    paths = [sample.image_path for sample in dataset.samples]
    expected = "a-2.png a.jpg classes-2.jpg empty____.png test_A.jpg test_a-2.jpg val_a.jpg"
    assert [path.name for path in paths] == expected.split()
    assert [bool(sample.labels) for sample in dataset.samples] == [1, 1, 1, 0, 1, 1, 1]
    assert paths[1].read_bytes() == ASTRONAUT_JPEG
    for path in paths[0], paths[2]:
        with Image.open(path) as image:
            assert not image.getexif()
            assert mean_absolute_error(image, CAT) < 4


def test_video_frames_round_trip_with_selected_classes(label_sources, tmp_path):
    videos = pytest.importorskip("tests.support.videos")
    path = videos.write_video(tmp_path / "clip.mp4", [np.asarray(ASTRONAUT)] * 4)
    dataset, error = label_sources(path, "--frame-stride", 3, "--classes", "person,cat")
    assert (error, dataset.classes) == (None, ("cat", "person"))
    assert [(sample.image_path.name, sample.labels[0]) for sample in dataset.samples] == [
        ("clip_000000.jpg", "person"),
        ("clip_000003.jpg", "person"),
    ]


def test_format_needs_an_empty_output_directory(run_cli, tmp_path):
    (tmp_path / "a.jpg").write_bytes(CAT_JPEG)
    arguments = "detect", tmp_path / "a.jpg", "--format", "yolo"
    assert "needs --save" in run_cli(*arguments)[0]
    assert "not an empty directory" in run_cli(*arguments, "--save", tmp_path)[0]
    assert list(tmp_path.iterdir()) == [tmp_path / "a.jpg"]
