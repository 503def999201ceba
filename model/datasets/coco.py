"""COCO JSON: one annotation file for all images."""

import json
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from model.class_names import validate_class_names
from model.datasets.samples import Annotation, DatasetIndex, ImageRecord, collect_errors
from model.datasets.split_names import find_split_in_name
from model.errors import add_path_to_errors
from model.types import Size

Id = int | str
PLACEHOLDER_CLASSES = ("_background_", "__background__", "__ignore__")  # as LabelMe writes them


class CocoImage(msgspec.Struct):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None

    @property
    def size(self) -> Size | None:
        return (round(self.width), round(self.height)) if self.width and self.height else None


class AnnotationKey(msgspec.Struct):
    """The fields that identify an annotation, which can be read even if the others are invalid."""

    image_id: Id
    id: Id | None = None


class CocoAnnotation(msgspec.Struct):
    category_id: Id
    bbox: list[float] | None = None
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False


class PolygonAnnotation(msgspec.Struct):
    segmentation: list[list[float]] = []


class CocoCategory(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: str | int | None = None


class CocoDocument(msgspec.Struct):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[Any] = []  # converted one by one, to report every invalid one


def read_index(path: Path, image_directory: Path | None) -> DatasetIndex:
    """Read the COCO file `path`, searching `image_directory` for its images first.

    Raises:
        YolodError: The JSON, its `images` or its `categories` are invalid.
    """
    with add_path_to_errors(path):
        # Exporters written in Python emit NaN for missing values, which msgspec's parser rejects.
        text = path.read_text("utf-8-sig")
        content = json.loads(text, parse_constant=lambda _: None, object_hook=_drop_unused_polygons)
        document = msgspec.convert(content, CocoDocument, strict=False)
        names = {str(category.id): str(category.name).strip() for category in document.categories}
        if len(names) != len(document.categories):
            raise ValueError("`categories` contains a duplicate id")
        annotations: dict[str, list[Annotation]] = {str(image.id): [] for image in document.images}
        if len(annotations) != len(document.images):
            raise ValueError("`images` contains a duplicate id")
        errors_by_image: dict[str, list[str]] = {image_id: [] for image_id in annotations}
        errors: list[str] = []
        orphans = []
        for index, data in enumerate(document.annotations):
            with collect_errors(errors, f"{path}, annotations[{index}]"):
                key = msgspec.convert(data, AnnotationKey, strict=False)
                image_id, location = (
                    str(key.image_id),
                    f"{path}, annotations[{index}] (id {key.id})",
                )
                if image_id not in annotations:
                    orphans.append(location)
                    continue
                with collect_errors(errors_by_image[image_id], location):
                    annotations[image_id].append(_parse_annotation(data, location, names))
        labels = {item.label for items in annotations.values() for item in items}
        classes = validate_class_names(_list_classes(document.categories, labels))
    directory_groups, records = _find_image_directories(path, image_directory), []
    for image in document.images:
        with collect_errors(errors, str(path)):
            image_path, image_id = _find_image(image.file_name, directory_groups), str(image.id)
            record = ImageRecord(image_path, annotations[image_id], image.size)
            record.errors.extend(errors_by_image[image_id])
            records.append(record)
    warnings = []
    if orphans:
        warnings.append(
            f"{len(orphans)} annotations have an image_id that is not in `images`: {orphans[0]}"
        )
    return DatasetIndex(records, classes, warnings, errors)


def _drop_unused_polygons(item: dict[str, Any]) -> dict[str, Any]:
    """Free the `segmentation` of an annotation with a `bbox`; it is most of a COCO file."""
    if item.get("bbox"):
        item.pop("segmentation", None)
    return item


def _parse_annotation(data: object, location: str, names: dict[str, str]) -> Annotation:
    item = msgspec.convert(data, CocoAnnotation, strict=False)
    if str(item.category_id) not in names:
        raise ValueError(f"category_id {item.category_id} is not in `categories`")
    if item.bbox:
        if len(item.bbox) != 4:
            raise ValueError(f"`bbox` must contain 4 numbers, got {len(item.bbox)}")
        x, y, width, height = item.bbox
        box = x, y, x + width, y + height
    else:
        polygons = msgspec.convert(data, PolygonAnnotation, strict=False).segmentation
        values = [value for polygon in polygons for value in polygon]
        if len(values) < 4:
            raise ValueError("expected a `bbox` or a polygon in `segmentation`")
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    label = names[str(item.category_id)]
    return Annotation(location, label, box, bool(item.ignore), bool(item.iscrowd))


def _list_classes(categories: Sequence[CocoCategory], labels: set[str]) -> list[str]:
    """List the distinct category names, except parents and placeholders that are not `labels`."""
    # Roboflow adds the project as the supercategory of all classes.
    parents = {item.supercategory for item in categories if item.supercategory != item.name}
    names = dict.fromkeys(str(category.name).strip() for category in categories)
    return [
        name for name in names if name in labels or name not in {*parents, *PLACEHOLDER_CLASSES}
    ]


def _find_image_directories(path: Path, image_directory: Path | None) -> list[list[Path]]:
    """Search the layouts of COCO itself, DETR, CVAT, Roboflow, Label Studio and FiftyOne.

    Returns:
        Groups of directories by descending priority. Those of one group are equally plausible.
    """
    parent = path.absolute().parent
    subset = path.stem.removeprefix("instances_").removeprefix("person_keypoints_")
    split = find_split_in_name(path.stem)
    groups = []
    for root in filter(None, (image_directory, parent, parent.parent)):
        groups += [[root / "images" / subset], [root / subset]]
        subdirectories = sorted([*root.glob("images/*/"), *root.glob("*/")])
        matches = [
            item for item in subdirectories if split and find_split_in_name(item.name) == split
        ]
        groups += [matches, [item / "images" for item in matches]]
        groups += [[root / name] for name in ("", "images", "data", "JPEGImages")]
    groups = [list(filter(Path.is_dir, group)) for group in groups]
    return list(filter(None, groups))


def _find_image(file_name: str, directory_groups: list[list[Path]]) -> Path:
    path = PurePosixPath(file_name.replace("\\", "/"))
    for relative_path in (path, path.name):  # `file_name` may be a path on the labeling machine
        for group in directory_groups:
            candidates = dict.fromkeys(directory / relative_path for directory in group)
            matches = list(filter(os.path.isfile, candidates))
            if len(matches) > 1:
                raise ValueError(
                    f"image {file_name!r} is both {matches[0]} and {matches[1]}; "
                    "pass --images DIRECTORY"
                )
            if matches:
                return matches[0]
    raise ValueError(
        f"image {file_name!r} was not found in {directory_groups[0][0]} or nearby; "
        "pass --images DIRECTORY"
    )
