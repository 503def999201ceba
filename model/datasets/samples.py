"""The format-independent representation of labeled images, and its validation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from model.errors import YolodError, add_path_to_errors
from model.processing.decoding import decode_image, read_exif_orientation
from model.processing.preprocessing import limit_size
from model.types import Size


@dataclass(frozen=True)
class Annotation:
    """One object as parsed from a label file, before validation."""

    location: str  # the file, and the line number or id, for error messages
    label: str
    box: Sequence[float]  # x1, y1, x2, y2
    difficult: bool = False
    crowd: bool = False


@dataclass(frozen=True)
class ImageRecord:
    """One image and its annotations, before the image is decoded."""

    image_path: Path
    annotations: list[Annotation]
    declared_size: Size | None = None  # the image size according to the label file
    is_normalized: bool = False  # whether coordinates are in [0, 1] instead of pixels
    errors: list[str] = field(default_factory=list)  # one per label that could not be parsed


@dataclass(frozen=True)
class DatasetIndex:
    """The output of each format's reader."""

    records: list[ImageRecord]
    classes: tuple[str, ...]
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # those without a record, as of a missing image


@dataclass(frozen=True)
class Sample:
    """A validated image with its ground truth. Arrays and `labels` have one entry per object."""

    image_path: Path
    size: Size  # after EXIF orientation
    boxes: NDArray[np.float32]  # (object_count, 4): zero-based x1, y1, x2, y2 at pixel edges
    labels: tuple[str, ...]
    difficult: NDArray[np.bool_]  # used in training, ignored in evaluation
    crowd: NDArray[np.bool_]  # many objects in one box; ignored in training and evaluation

    @property
    def evaluated_mask(self) -> NDArray[np.bool_]:
        """The objects that count toward recall: neither difficult nor crowd. (object_count,)."""
        return ~(self.difficult | self.crowd)

    def filter_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy with only the objects whose label is in `classes`."""
        keep = np.array([label in classes for label in self.labels], np.bool_)
        return replace(
            self,
            boxes=self.boxes[keep],
            labels=tuple(label for label in self.labels if label in classes),
            difficult=self.difficult[keep],
            crowd=self.crowd[keep],
        )


@contextmanager
def collect_errors(errors: list[str], location: str | None = None) -> Iterator[None]:
    """Append a YolodError or ValueError to `errors`, prefixed with `location`, and suppress it."""
    try:
        yield
    except (YolodError, ValueError) as error:
        errors.append(f"{location}: {error}" if location else str(error))


def validate_record(record: ImageRecord) -> Sample | list[str]:
    """Decode the image, convert the boxes to EXIF-oriented pixels and clip them to the image.

    Returns:
        The sample without its boxes of zero area. Or else all error messages: `record.errors`,
        an image that cannot be decoded or differs from `record.declared_size`, and each box that
        is not finite, has a negative size or lies outside the image.
    """
    annotations, errors = record.annotations, list(record.errors)
    try:
        size, boxes = _convert_boxes(record)
    except YolodError as error:
        return [*errors, str(error)]
    clipped_boxes = boxes.clip(0, np.array(size * 2, np.float32))
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for item, box, clipped in zip(annotations, boxes, clipped_boxes, strict=True):
        if not np.isfinite(box).all():
            errors.append(f"{item.location}: {_format_box(box)} is not finite")
        elif (box[2:] < box[:2]).any():
            errors.append(f"{item.location}: {_format_box(box)} has a negative size")
        elif (box[2:] > box[:2]).all() and not (clipped[2:] > clipped[:2]).all():
            errors.append(
                f"{item.location}: {_format_box(box)} is outside the {size[0]}x{size[1]} image"
            )
    annotations = list(compress(annotations, has_area))
    return errors or Sample(
        record.image_path,
        size,
        clipped_boxes[has_area],
        labels=tuple(item.label for item in annotations),
        difficult=np.array([item.difficult for item in annotations], np.bool_),
        crowd=np.array([item.crowd for item in annotations], np.bool_),
    )


def _convert_boxes(record: ImageRecord) -> tuple[Size, NDArray[np.float32]]:
    """Return the oriented image's size, and the boxes (object_count, 4) in its pixels."""
    boxes = np.array([item.box for item in record.annotations], np.float32).reshape(-1, 4)
    with add_path_to_errors(record.image_path):
        data = record.image_path.read_bytes()
        _, size = decode_image(data, partial(limit_size, 32))
        if record.is_normalized:
            boxes *= np.array(size * 2, np.float32)
        elif record.declared_size and record.declared_size != size:
            boxes = _orient_boxes(boxes, record.declared_size, size, read_exif_orientation(data))
    return size, boxes


def _format_box(box: NDArray[np.float32]) -> str:
    return "box x1={:g} y1={:g} x2={:g} y2={:g}".format(*box)


def _orient_boxes(
    boxes: NDArray[np.float32], declared_size: Size, size: Size, orientation: int
) -> NDArray[np.float32]:
    """Apply the EXIF `orientation` to boxes that were labeled on the stored, unrotated pixels.

    Labeling tools that ignore EXIF are recognized by a `declared_size` that is `size` transposed.
    """
    if orientation < 5 or declared_size != size[::-1]:
        raise ValueError(
            f"the image is {size[0]}x{size[1]}, "
            f"but its label file declares {declared_size[0]}x{declared_size[1]}"
        )
    points = boxes.reshape(-1, 2, 2)[..., ::-1]
    mirrored = [orientation in (6, 7), orientation in (7, 8)]
    points = np.where(mirrored, np.array(size, np.float32) - points, points)
    # Mirroring an axis swaps its minimum and maximum.
    return np.where(mirrored, points[:, ::-1], points).reshape(-1, 4)
