"""YOLO text datasets: finds the images, their label files and the class names."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from model.class_names import read_class_names
from model.datasets.samples import DatasetIndex, ImageRecord
from model.datasets.yolo_config import DataConfig, find_config, is_config, read_config
from model.datasets.yolo_labels import LabelSchema, read_labels, resemble_poses
from model.errors import YolodError, add_path_to_errors
from model.files import IMAGE_SUFFIX_PATTERN, find_files, has_suffix

NAMES_FILE_PATTERNS = ("classes.txt", "[!.]*.names", "_darknet.labels")


def read_split(
    path: Path, split: str, names_path: Path | None, image_directory: Path | None
) -> DatasetIndex:
    """Read the key `split` of the `data.yaml` at `path`. An absent val or test gives no records.

    `names_path` replaces the file's `names`, and `image_directory` is passed to `list_images`.

    Raises:
        YolodError: The file is invalid or lacks `train`, or one of its paths does not exist.
    """
    config = read_config(path)
    if split == "train" and split not in config.sources:
        raise YolodError(f"{path} has no `train` key; add it with the path of the training images")
    image_paths, errors = [], []
    for source in config.resolve_sources(split):
        if not source.exists():
            raise YolodError(f"{path}: the `{split}` path {source} does not exist")
        if image_directory and source.is_dir():
            raise YolodError(f"--images conflicts with the `{split}` directory of {path}")
        source_images, source_errors = list_images(source, image_directory)
        image_paths += source_images
        errors += source_errors
    return _build_index(image_paths, _build_schema(config, names_path), path, errors)


def read_list(path: Path, names_path: Path | None, image_directory: Path | None) -> DatasetIndex:
    """Read the images that the text file `path` lists. See `list_images` and `read_directory`."""
    image_paths, errors = list_images(path, image_directory)
    directories = [path.absolute().parent, *(image.parent for image in image_paths[:1])]
    return _build_index(image_paths, _find_schema(directories, names_path), path, errors)


def read_directory(
    directory: Path,
    image_paths: Sequence[Path],
    names_path: Path | None,
    image_directory: Path | None,
) -> DatasetIndex:
    """Read the labels of `image_paths`, which are under `image_directory` or else `directory`.

    Class names come from `names_path`, or else from a `data.yaml` or a file that matches
    `NAMES_FILE_PATTERNS` near `directory` or the images.

    Raises:
        YolodError: No images, class names or label files are found.
    """
    if not image_paths:
        raise YolodError(f"{image_directory or directory} has no images; pass --images DIRECTORY")
    root = directory.absolute()
    schema = _find_schema([root, image_paths[0].parent], names_path)

    def list_label_directories(parent: Path) -> list[Path]:
        if not image_directory:
            return _list_label_directories(parent)
        relative_path = parent.relative_to(image_directory.absolute())
        return [root / relative_path, root / "labels" / relative_path]

    return _build_index(image_paths, schema, directory, [], list_label_directories)


def is_image_list(path: Path) -> bool:
    """Return whether the text file `path` lists images, as opposed to an image's labels."""
    words = path.read_text("utf-8-sig", "replace").split()
    return bool(words) and has_suffix(Path(words[-1]), IMAGE_SUFFIX_PATTERN)


def list_images(path: Path, image_directory: Path | None) -> tuple[list[Path], list[str]]:
    """List the images under the directory `path`, or those that the text file `path` names.

    A listed name is resolved against `image_directory` if given, then against the list's
    directory, the working directory and the parent of the list's directory.

    Returns:
        The image paths, and an error message for each listed image that does not exist.
    """
    if path.is_dir():
        return find_files(path, IMAGE_SUFFIX_PATTERN), []
    with add_path_to_errors(path):
        lines = path.read_text("utf-8-sig").splitlines()
    parent, image_paths, errors = path.absolute().parent, [], []
    for line_number, line in enumerate(lines, 1):
        if name := line.strip().replace("\\", "/"):
            # Darknet's and CVAT's lists are stored in data/, yet prefix each path with it.
            candidates = [parent / name, parent / name.removeprefix("data/")]
            candidates += [Path(name), parent.parent / name]
            if image_directory:
                candidates[:0] = [image_directory / name, image_directory / Path(name).name]
            if image_path := next(filter(os.path.isfile, candidates), None):
                image_paths.append(image_path.absolute())
            else:
                errors.append(
                    f"{path}, line {line_number}: image {name[:200]!r} does not exist; "
                    "pass --images DIRECTORY"
                )
    return image_paths, errors


def _find_schema(directories: Sequence[Path], names_path: Path | None) -> LabelSchema:
    """Build the schema from `names_path` and from the files in or near `directories`."""
    if names_path and is_config(names_path):
        return _build_schema(read_config(names_path), None)
    nearby_directories = [
        nearby
        for root in directories
        for nearby in (root, root / "labels", root.parent, _get_labels_directory(root))
    ]
    if directories[0].parent.name.lower() == "images" or directories[0].name.lower() == "images":
        nearby_directories.append(directories[0].parent.parent)  # images/val or valid/images
    for directory in nearby_directories:
        matches = (path for name in NAMES_FILE_PATTERNS for path in sorted(directory.glob(name)))
        found_path, config_path = next(matches, None), find_config(directory)
        if config_path:
            return _build_schema(read_config(config_path), names_path or found_path)
        if found_path:
            return LabelSchema(read_class_names(names_path or found_path))
    if names_path:
        return LabelSchema(read_class_names(names_path))
    raise YolodError(
        f"{directories[0]} contains no VOC XML, and YOLO text labels need class names: add a "
        "classes.txt, or pass --names. For COCO, pass the .json file"
    )


def _build_schema(config: DataConfig, names_path: Path | None) -> LabelSchema:
    fields, names = config.fields, config.names
    if names_path:
        is_yaml = is_config(names_path)
        names = read_config(names_path).names if is_yaml else read_class_names(names_path)
    names = names or tuple(f"class_{class_id}" for class_id in range(fields.nc or 0))
    if not names:
        raise YolodError(f"{config.file_path} has no `names` or `nc` key; add one, or pass --names")
    keypoint_value_count = math.prod(fields.kpt_shape) if fields.kpt_shape else None
    return LabelSchema(names, keypoint_value_count, fields.task in ("segment", "obb"))


def _get_labels_directory(directory: Path) -> Path:
    """Replace the last `images` or `JPEGImages` component of `directory` with `labels`."""
    for parent in (directory, *directory.parents):
        if parent.name.lower() in ("images", "jpegimages"):
            return parent.with_name("labels") / directory.relative_to(parent)
    return directory


def _list_label_directories(image_directory: Path) -> list[Path]:
    return [image_directory, _get_labels_directory(image_directory)]


def _build_index(
    image_paths: Sequence[Path],
    schema: LabelSchema,
    source: Path,
    errors: list[str],
    list_label_directories: Callable[[Path], list[Path]] = _list_label_directories,
) -> DatasetIndex:
    images_by_directory = defaultdict(list)
    for image_path in image_paths:
        images_by_directory[image_path.parent].append(image_path)
    records, unlabeled_images, orphan_labels, polygons = [], [], [], []
    for directory, directory_images in images_by_directory.items():
        label_paths = {
            path.stem: path
            for label_directory in filter(Path.is_dir, list_label_directories(directory))
            for path in label_directory.iterdir()
            if has_suffix(path, "txt")
        }
        for image_path in directory_images:
            record = ImageRecord(image_path, [], is_normalized=True)
            if label_path := label_paths.get(image_path.stem):
                annotations, rows = read_labels(label_path, schema, record.errors)
                record.annotations.extend(annotations)
                polygons += rows
            else:
                unlabeled_images.append(image_path)
            records.append(record)
        image_stems = {
            path.stem for path in directory.iterdir() if has_suffix(path, IMAGE_SUFFIX_PATTERN)
        }
        orphan_labels += [
            path
            for stem, path in label_paths.items()
            if stem not in image_stems and stem != "classes" and not stem.startswith(".")
        ]
    if image_paths and len(unlabeled_images) == len(image_paths):
        raise YolodError(f"{source}: no image has a .txt file in its directory or under labels/")
    if not schema.has_polygons and resemble_poses(polygons):
        raise YolodError(
            f"{source}: the labels could be polygons or boxes with keypoints; in a data.yaml, "
            "set `task: segment` for polygons, or `kpt_shape: [COUNT, 2 or 3]` for keypoints"
        )
    warnings = [
        f"{len(items)} {description}: {items[0]}"
        for items, description in (
            (unlabeled_images, "images have no .txt file and are treated as background"),
            (orphan_labels, ".txt files have no image"),
        )
        if items
    ]
    classes = tuple(dict.fromkeys(schema.names))
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        warnings.append(f"class ids with the same name are merged: {', '.join(repeated)}")
    return DatasetIndex(records, classes, warnings, errors)
