"""Labeled images in VOC XML, COCO JSON or YOLO text format. See docs/training.md."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from model.class_names import match_class_name
from model.cpu import get_available_cpu_count
from model.datasets.samples import Sample, validate_record
from model.datasets.sources import read_indices
from model.errors import YolodError

MAX_REPORTED_ERRORS = 50


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    classes: tuple[str, ...]
    warnings: list[str]  # one per kind of file or annotation that was skipped or reinterpreted
    errors: list[str] = field(default_factory=list)  # their images are not in `samples`

    def describe(self) -> str:
        """Format the image count and the object count of each class, then one warning per line."""
        counts = Counter(label for sample in self.samples for label in sample.labels)
        objects = ", ".join(f"{name} {counts[name]}" for name in self.classes)
        return "\n  ".join([f"{len(self.samples)} images; {objects}", *self.warnings])

    def match_classes(self, known_names: Collection[str]) -> Self:
        """Return a copy whose classes are spelled as in `known_names`, such as `car` for `Car`."""
        names = {name: match_class_name(name, known_names) for name in self.classes}
        return self.rename_classes(names)

    def rename_classes(self, new_names: Mapping[str, str]) -> Self:
        """Return a copy with `new_names` (old: new) applied. Classes of one name are merged."""
        samples = [
            replace(sample, labels=tuple(new_names.get(name, name) for name in sample.labels))
            for sample in self.samples
        ]
        classes = tuple(dict.fromkeys(new_names.get(name, name) for name in self.classes))
        return replace(self, samples=samples, classes=classes)


def load_dataset(
    paths: Sequence[Path],
    split: str,
    names_path: Path | None = None,
    selected_classes: Sequence[str] = (),
    *,
    image_directory: Path | None = None,
    class_map: Mapping[str, str] | None = None,
    skip_invalid: bool = False,
) -> Dataset:
    """Read, validate and concatenate datasets. Every image is decoded once.

    Args:
        paths: Directories, `data.yaml` files, COCO `.json` files or `.txt` image lists.
        split: "train", "val" or "test". A path that defines no splits is read whole.
        names_path: The class names of YOLO text labels. By default they are searched for.
        selected_classes: The classes to keep after `class_map`, in this order. Empty keeps all.
        image_directory: The directory of the images. By default it is searched for.
        class_map: New class names, by their names in the dataset.
        skip_invalid: Omit each image that is invalid or has an invalid label, instead of raising.

    Raises:
        YolodError: A file is missing or invalid, or a selected class is not in the dataset.
    """
    indices = [
        index for path in paths for index in read_indices(path, split, names_path, image_directory)
    ]
    classes = tuple(dict.fromkeys(name for index in indices for name in index.classes))
    warnings = [warning for index in indices for warning in index.warnings]
    errors = [error for index in indices for error in index.errors]
    records = [record for index in indices for record in index.records]
    samples, empty_box_count = [], 0
    with ThreadPoolExecutor(get_available_cpu_count()) as pool:
        for record, result in zip(records, pool.map(validate_record, records), strict=True):
            if isinstance(result, Sample):
                samples.append(result)
                empty_box_count += len(record.annotations) - len(result.labels)
            else:
                errors += result
    if not skip_invalid:
        raise_for_errors(errors)
    if errors:
        warnings.append(f"{len(errors)} errors, whose images are skipped:{_format_errors(errors)}")
    if empty_box_count:
        warnings.append(f"{empty_box_count} boxes have no area and are skipped")
    dataset = Dataset(samples, classes, warnings, errors)
    if class_map:
        dataset = _apply_class_map(dataset, class_map)
    if selected_classes:
        dataset = _select_classes(dataset, selected_classes)
    if crowd_count := sum(int(sample.crowd.sum()) for sample in dataset.samples):
        dataset.warnings.append(
            f"{crowd_count} crowd boxes are excluded from training and evaluation"
        )
    return dataset


def raise_for_errors(errors: Sequence[str]) -> None:
    """Raise one YolodError that lists the first `MAX_REPORTED_ERRORS` of `errors`, if any."""
    if errors := list(dict.fromkeys(errors)):
        raise YolodError(
            f"the dataset has {len(errors)} errors; correct them, or pass --skip-invalid to skip "
            f"their images:{_format_errors(errors)}"
        )


def _format_errors(errors: Sequence[str]) -> str:
    lines = list(errors[:MAX_REPORTED_ERRORS])
    if len(errors) > len(lines):
        lines.append(f"and {len(errors) - len(lines)} more")
    return "".join(f"\n    {line}" for line in lines)


def _apply_class_map(dataset: Dataset, class_map: Mapping[str, str]) -> Dataset:
    keys = {name: match_class_name(name, class_map) for name in dataset.classes}
    if dataset.samples and (unused := [key for key in class_map if key not in keys.values()]):
        dataset.warnings.append(f"--class-map names absent classes: {', '.join(unused)}")
    new_names = {name: class_map[key] for name, key in keys.items() if key in class_map}
    return dataset.rename_classes(new_names)


def _select_classes(dataset: Dataset, selected_classes: Sequence[str]) -> Dataset:
    classes = tuple(dict.fromkeys(selected_classes))
    dataset = dataset.match_classes(classes)
    if dataset.samples and (unknown := [name for name in classes if name not in dataset.classes]):
        raise YolodError(
            f"the dataset has no class {unknown[0]!r}, only {', '.join(dataset.classes)}"
        )
    labels = (label for sample in dataset.samples for label in sample.labels)
    excluded_count = sum(label not in classes for label in labels)
    dataset.warnings.append(f"{excluded_count} objects of other classes are treated as background")
    samples = [sample.filter_classes(classes) for sample in dataset.samples]
    return replace(dataset, samples=samples, classes=classes)
