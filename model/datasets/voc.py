"""PASCAL VOC XML: one annotation file per image."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from model.datasets.samples import Annotation, DatasetIndex, ImageRecord, collect_errors
from model.errors import add_path_to_errors
from model.files import IMAGE_SUFFIX_PATTERN, find_files

BOOLEANS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
# Masks and previews, which have the names of their images.
DERIVED_DIRECTORY_PATTERN = r"Segmentation(Class|Object).*|(Annotations)?Visualization"


def read_split(path: Path, image_directory: Path | None) -> DatasetIndex:
    """Read the images listed in `path`, such as `VOC2007/ImageSets/Main/trainval.txt`.

    The images are under `image_directory`, or else under the dataset's `JPEGImages` or `images`.

    Raises:
        YolodError: The list is unreadable.
    """
    root = path.absolute().parent.parent.parent
    with add_path_to_errors(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    xml_directory, xml_paths = root / "Annotations", []
    xml_by_name: dict[str, Path] = {}
    for file in find_files(xml_directory, "xml"):
        xml_by_name.setdefault(file.stem, file)
        xml_by_name[file.relative_to(xml_directory).with_suffix("").as_posix()] = file
    for line in lines:
        # A class's list, such as person_val.txt, has a second column: 1, 0 or -1.
        name = line if line in xml_by_name else re.sub(r"\s+(-1|0|1)$", "", line)
        xml_paths.append(xml_by_name.get(name, xml_directory / f"{name}.xml"))
    directories = [image_directory] if image_directory else [root / "JPEGImages", root / "images"]
    image_paths = [file for item in directories for file in find_files(item, IMAGE_SUFFIX_PATTERN)]
    return _build_index(xml_paths, image_paths)


def read_files(xml_paths: Sequence[Path], image_paths: Sequence[Path]) -> DatasetIndex:
    """Read `xml_paths`, matching each by its stem to one of `image_paths`."""
    image_paths = [
        path
        for path in image_paths
        if not re.fullmatch(DERIVED_DIRECTORY_PATTERN, path.parent.name)
    ]
    index = _build_index(xml_paths, image_paths)
    # Labeling tools write no XML for a skipped image, so it cannot be treated as background.
    stems = {path.stem for path in xml_paths}
    if skipped := [path for path in image_paths if path.stem not in stems]:
        index.warnings.append(f"{len(skipped)} images have no XML and are skipped: {skipped[0]}")
    return index


def _build_index(xml_paths: Sequence[Path], image_paths: Sequence[Path]) -> DatasetIndex:
    images_by_stem = defaultdict(list)
    for image_path in image_paths:
        images_by_stem[image_path.stem].append(image_path)
    records = []
    errors: list[str] = []
    for path in xml_paths:
        with collect_errors(errors), add_path_to_errors(path):
            records.append(_read_record(path, images_by_stem[path.stem]))
    labels = {annotation.label for record in records for annotation in record.annotations}
    return DatasetIndex(records, tuple(sorted(labels)), errors=errors)


def _read_record(xml_path: Path, candidates: list[Path]) -> ImageRecord:
    root = _parse_xml(xml_path.read_bytes())
    image_path = _select_image(xml_path, _get_text(root, "filename"), candidates)
    width, height = (float(_get_text(root, tag) or 0) for tag in ("size/width", "size/height"))
    if not math.isfinite(width + height):
        raise ValueError(f"<size> must be finite, got {width}x{height}")
    record = ImageRecord(
        image_path, [], (round(width), round(height)) if width and height else None
    )
    # Direct children only: a person's <part> boxes are not objects.
    for element in root.findall("object"):
        location = f"{xml_path}, line {element.get('line')}"
        with collect_errors(record.errors, location):
            record.annotations.append(_parse_object(location, element))
    return record


def _select_image(xml_path: Path, filename: str, candidates: list[Path]) -> Path:
    """Select the image of `xml_path` from the `candidates` that have the same stem."""
    ranks = [
        (
            path.parent == xml_path.parent,
            len(set(path.parent.parts) & set(xml_path.parent.parts)),
            "JPEGImages" in path.parts,
            path.name == filename,
        )
        for path in candidates
    ]
    best_rank = max(ranks, default=None)
    matches = [path for path, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
    if len(matches) != 1:
        raise ValueError(
            f"expected 1 image named {xml_path.stem}.*, found {len(matches)}; "
            "pass --images DIRECTORY"
        )
    return matches[0]


def _parse_xml(data: bytes) -> Element:
    """Parse `data`, giving each element a `line` attribute. ElementTree discards line numbers."""
    parser, builder = expat.ParserCreate(), TreeBuilder()
    parser.StartElementHandler = lambda tag, _: builder.start(
        tag, {"line": str(parser.CurrentLineNumber)}
    )
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    encodings = []
    parser.XmlDeclHandler = lambda _version, encoding, _standalone: encodings.append(encoding)
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        raise ValueError(str(error)) from None
    except (LookupError, ValueError):  # an unknown or a multi-byte encoding
        raise ValueError(
            f"the XML encoding {encodings[0]!r} is not supported; convert the file to UTF-8"
        ) from None
    root = builder.close()
    if root.tag != "annotation":
        raise ValueError(f"the root element of VOC XML must be <annotation>, got <{root.tag}>")
    return root


def _parse_object(location: str, element: Element) -> Annotation:
    label, difficult = _get_text(element, "name"), _get_text(element, "difficult").lower()
    if not label:
        raise ValueError("<object> has no <name>")
    if difficult not in BOOLEANS:
        raise ValueError(f"<difficult> must be 0 or 1, got {difficult!r}")
    values = [_get_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    try:
        x1, y1, x2, y2 = map(float, values)
    except ValueError:
        raise ValueError(f"<bndbox> must contain 4 numbers, got {values}") from None
    # VOC coordinates are one-based and inclusive.
    return Annotation(location, label, (x1 - 1, y1 - 1, x2, y2), BOOLEANS[difficult])


def _get_text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()
