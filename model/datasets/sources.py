"""Infers the format and the splits of a dataset path, and calls its reader."""

from collections import defaultdict
from pathlib import Path

from model.datasets import coco, voc, yolo
from model.datasets.samples import DatasetIndex
from model.datasets.split_names import assign_splits, parse_split_name
from model.datasets.yolo_config import find_config, is_config, read_config
from model.errors import YolodError
from model.files import IMAGE_SUFFIX_PATTERN, find_files, has_suffix

VOC_LIST_PATTERNS = tuple(f"{'*/' * depth}ImageSets/Main/*.txt" for depth in range(3))
FALLBACK_TRAINING_LISTS = ("trainval", "default")  # CVAT names its only subset "default"


def has_splits(path: Path, image_directory: Path | None) -> bool:
    """Return whether `read_indices` reads different images of `path` for different splits."""
    if not path.is_dir():
        return is_config(path)
    if _find_split_files(path):
        return True
    return bool(_assign_directory_splits(path, _find_images(path, image_directory)))


def read_indices(
    path: Path, split: str, names_path: Path | None, image_directory: Path | None
) -> list[DatasetIndex]:
    """Read the labels of `split` at `path`, or all of them if `path` defines no splits.

    The parameters are those of `load_dataset`. Raises YolodError if `path` is not a dataset.
    """
    if not path.exists():
        raise YolodError(f"{path} does not exist")
    if not path.is_dir():
        if is_config(path) and read_config(path).names:
            names_path = None  # --names is meant for another of the run's paths
        return [_read_file(path, split, names_path, image_directory)]
    if split_files := _find_split_files(path):
        files = split_files.get(split, [])
        return [_read_file(file, split, names_path, image_directory) for file in files]
    return _read_directory(path, split, names_path, image_directory)


def list_test_images(path: Path, image_directory: Path | None) -> list[Path]:
    """List the images that the `data.yaml` or the image lists at `path` reserve for testing."""
    if path.is_dir():
        files = _find_split_files(path).get("test", [])
    else:
        files = [path] if is_config(path) else []
    image_paths = []
    for file in files:
        if _is_voc_list(file):
            records = voc.read_split(file, image_directory).records
            image_paths += [record.image_path for record in records]
            continue
        # Roboflow declares `test` even if the export has no such directory.
        sources = read_config(file).resolve_sources("test") if is_config(file) else [file]
        for source in filter(Path.exists, sources):
            image_paths += yolo.list_images(source, image_directory)[0]
    return image_paths


def _read_file(
    path: Path, split: str, names_path: Path | None, image_directory: Path | None
) -> DatasetIndex:
    if is_config(path):
        return yolo.read_split(path, split, names_path, image_directory)
    if has_suffix(path, "json"):
        return coco.read_index(path, image_directory)
    if not has_suffix(path, "txt"):
        raise YolodError(f"{path} is not a directory, a data.yaml, a COCO .json or a .txt list")
    if _is_voc_list(path):
        return voc.read_split(path, image_directory)
    return yolo.read_list(path, names_path, image_directory)


def _is_voc_list(path: Path) -> bool:
    return path.absolute().parent.parent.name == "ImageSets"


def _find_split_files(directory: Path) -> dict[str, list[Path]]:
    """Map splits to the `data.yaml` or the image lists in `directory` that define them."""
    if (config_path := find_config(directory)) and (splits := read_config(config_path).sources):
        # CVAT's subsets have any names, so `read_split` reports a missing `train` key.
        return {split: [config_path] for split in ("train", *splits)}
    lists = [path for pattern in VOC_LIST_PATTERNS for path in sorted(directory.glob(pattern))]
    lists = lists or [
        path
        for path in sorted(directory.glob("*.txt"))
        if parse_split_name(path.stem) and yolo.is_image_list(path)
    ]
    files = defaultdict(list)
    for path in lists:
        if split := parse_split_name(path.stem):
            files[split].append(path)
    if not files.keys() & {"val", "test"}:
        return {}
    covered_directories = {path.parent for path in files["train"]}
    files["train"] += [
        path
        for path in lists
        if path.stem.lower() in FALLBACK_TRAINING_LISTS and path.parent not in covered_directories
    ]
    return files


def _find_images(directory: Path, image_directory: Path | None) -> list[Path]:
    return find_files((image_directory or directory).absolute(), IMAGE_SUFFIX_PATTERN)


def _assign_directory_splits(directory: Path, image_paths: list[Path]) -> dict[Path, str]:
    """Map images and XML files to their directories' splits; empty if none is val or test."""
    splits = assign_splits(image_paths) | assign_splits(find_files(directory.absolute(), "xml"))
    return splits if {"val", "test"} & set(splits.values()) else {}


def _read_directory(
    directory: Path, split: str, names_path: Path | None, image_directory: Path | None
) -> list[DatasetIndex]:
    image_paths = _find_images(directory, image_directory)
    xml_paths = [] if names_path else find_files(directory.absolute(), "xml")
    is_voc, warnings = bool(xml_paths), []
    if splits := _assign_directory_splits(directory, image_paths):
        # VOC datasets may have split directories for only their images or only their XML files.
        splits_by_stem = {path.stem: name for path, name in splits.items()} if is_voc else {}
        splits = {
            path: splits.get(path) or splits_by_stem.get(path.stem, "train")
            for path in image_paths + xml_paths
        }
        if other_paths := [path for path in image_paths if splits[path] != split]:
            warnings.append(f"{len(other_paths)} images are in other splits: {other_paths[0]}")
        image_paths = [path for path in image_paths if splits[path] == split]
        xml_paths = [path for path in xml_paths if splits[path] == split]
        if not image_paths:
            return []
    if is_voc:
        index = voc.read_files(xml_paths, image_paths)
    else:
        index = yolo.read_directory(directory, image_paths, names_path, image_directory)
    index.warnings.extend(warnings)
    return [index]
