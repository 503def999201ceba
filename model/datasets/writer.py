"""Writing images and their detections as a model-labeled COCO or YOLO dataset."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

import cv2
import simplejpeg
import yaml

from model.errors import YolodError
from model.files import OutputError, convert_write_errors, write_atomically
from model.processing.decoding import decode_image
from model.processing.formats import open_image
from model.processing.memory_budget import MemoryBudget
from model.processing.orientation import get_orientation
from model.types import Detections, ImageArray, Size

DatasetFormat = Literal["coco", "yolo"]
COCO_PATH = "annotations/instances_default.json"  # CVAT's name for a dataset without subsets
# CVAT needs a subset's directory, and Label Studio needs images/ and labels/ without one below.
YOLO_SUBSET = "train"
COPIED_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}
LOSSLESS_FORMATS = ("PNG", "GIF", "BMP", "TIFF")
MAX_STEM_BYTES = 200


@dataclass(frozen=True)
class DatasetImage:
    """A JPEG or PNG file without EXIF rotation."""

    data: bytes
    suffix: str


def encode_dataset_image(source: bytes | ImageArray, memory_budget: MemoryBudget) -> DatasetImage:
    """Return `source`, an encoded image or RGB pixels, in a form that all labeling tools agree on.

    Tools differ in their formats and in whether they apply the EXIF orientation. So only an
    unrotated JPEG or PNG is kept unchanged. Raises ImageError if another cannot be decoded.
    """
    image_format = None
    if isinstance(source, bytes):
        with open_image(source) as image:
            image_format = image.format
            if image_format in COPIED_SUFFIXES and get_orientation(image) == 1:
                return DatasetImage(source, COPIED_SUFFIXES[image_format])
        source, _ = decode_image(source, lambda size: size, memory_budget)
    if image_format in LOSSLESS_FORMATS:
        _, encoded = cv2.imencode(".png", cv2.cvtColor(source, cv2.COLOR_RGB2BGR))
        return DatasetImage(encoded.tobytes(), ".png")
    return DatasetImage(simplejpeg.encode_jpeg(source, 95, colorsubsampling="420"), ".jpg")


class DatasetWriter:
    """Adds images to one flat `images` directory. `open_dataset_writer` creates one."""

    def __init__(
        self,
        directory: Path,
        dataset_format: DatasetFormat,
        class_names: Sequence[str],
        class_ids: Sequence[int],
        description: str,
    ) -> None:
        self._directory, self._format, self._description = directory, dataset_format, description
        self._label_ids = {class_id: index for index, class_id in enumerate(sorted(set(class_ids)))}
        self._names = [class_names[class_id] for class_id in self._label_ids]
        self._image_directory = f"{YOLO_SUBSET}/images" if dataset_format == "yolo" else "images"
        self._used_stems = {"classes"}  # labeling tools reserve labels/classes.txt
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_image(
        self, name: PurePath, image: DatasetImage, size: Size, detections: Detections
    ) -> Path:
        """Write `image` under a unique form of the relative `name`, and return its path.

        `detections` are in pixels of an image of `size`. Raises OutputError if a write fails.
        """
        if not self._images:
            with convert_write_errors(self._directory):  # fails if another run has started here
                (self._directory / self._image_directory).mkdir(parents=True)
        stem = self._reserve_stem(name)
        boxes = [
            (self._label_ids[class_id], [x1, y1, round(x2 - x1, 1), round(y2 - y1, 1)], score)
            for class_id, (x1, y1, x2, y2), score in zip(
                detections.class_ids.tolist(),
                detections.boxes.astype(float).round(1).tolist(),
                detections.scores.astype(float).round(4).tolist(),
                strict=True,
            )
            if x2 > x1 and y2 > y1
        ]
        path = self._write_file(f"{self._image_directory}/{stem}{image.suffix}", image.data)
        image_id = len(self._images) + 1
        if self._format == "yolo":
            lines = [_format_yolo_line(label_id, box, size) for label_id, box, _ in boxes]
            try:
                self._write_lines(f"{YOLO_SUBSET}/labels/{stem}.txt", lines)
            except BaseException:
                path.unlink()  # an image without its labels would be trained on as background
                raise
        else:
            for label_id, box, score in boxes:
                self._annotations.append(
                    {
                        "id": len(self._annotations) + 1,
                        "image_id": image_id,
                        "category_id": label_id + 1,
                        "bbox": box,
                        "area": round(box[2] * box[3], 2),
                        "segmentation": [],
                        "iscrowd": 0,
                        "score": score,
                    }
                )
        self._images.append(
            {"id": image_id, "file_name": path.name, "width": size[0], "height": size[1]}
        )
        return path

    def finish(self) -> None:
        """Write the files that list the images and classes. Raises OutputError if that fails."""
        if not self._images:
            return
        if self._format == "yolo":
            self._write_lines(f"{YOLO_SUBSET}/classes.txt", self._names)
            config = {"train": self._image_directory, "names": dict(enumerate(self._names))}
            text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
            # A comment, since CVAT reads each unknown key as a subset.
            self._write_file("data.yaml", f"# {self._description}\n{text}".encode())
            return
        document = {
            "info": {"description": self._description},
            "licenses": [],
            "categories": [
                {"id": index, "name": name, "supercategory": ""}
                for index, name in enumerate(self._names, 1)
            ],
            "images": self._images,
            "annotations": self._annotations,
        }
        self._write_file(COCO_PATH, json.dumps(document).encode())

    def _reserve_stem(self, name: PurePath) -> str:
        """Flatten `name`, since tools read directories such as `val` as splits, or ignore them."""
        base = re.sub(r"[^\w-]", "_", str(name.with_name(name.stem)))
        base = base.encode()[-MAX_STEM_BYTES:].decode(errors="ignore")
        stems = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if stem.casefold() not in self._used_stems)
        self._used_stems.add(stem.casefold())
        return stem

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        self._write_file(name, "".join(f"{line}\n" for line in lines).encode())

    def _write_file(self, name: str, data: bytes) -> Path:
        path = self._directory / name
        with write_atomically(path) as temporary_path:
            path.parent.mkdir(exist_ok=True)
            temporary_path.write_bytes(data)
        return path


def _format_yolo_line(label_id: int, box: Sequence[float], size: Size) -> str:
    x, y, width, height = (value / side for value, side in zip(box, size * 2, strict=True))
    return f"{label_id} {x + width / 2:.6f} {y + height / 2:.6f} {width:.6f} {height:.6f}"


@contextmanager
def open_dataset_writer(
    directory: Path,
    dataset_format: DatasetFormat,
    class_names: Sequence[str],
    class_ids: Sequence[int] | None,
    model_name: str,
) -> Iterator[DatasetWriter]:
    """Yield a writer. However the block ends, the dataset lists the images that were added.

    Args:
        directory: The dataset's root, which must be absent or empty.
        dataset_format: The format of the labels.
        class_names: The model's classes.
        class_ids: The classes that the dataset declares, renumbered in order; None for all.
        model_name: Recorded in the dataset's metadata.

    Raises:
        YolodError: `directory` has contents, which could be labels that a person has corrected.
        OutputError: A write failed.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise YolodError(
            f"{directory} is not an empty directory; with --format, --save needs a new one"
        )
    description = f"model-labeled by yolod with the model {model_name!r}"
    class_ids = class_ids or range(len(class_names))
    writer = DatasetWriter(directory, dataset_format, class_names, class_ids, description)
    try:
        yield writer
    except OutputError:
        with suppress(OutputError):  # report the first failure
            writer.finish()
        raise
    except BaseException:
        writer.finish()
        raise
    writer.finish()
