"""The lines of YOLO text labels: boxes, tracks, poses, polygons and oriented boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from model.datasets.samples import Annotation, collect_errors
from model.errors import add_path_to_errors

COORDINATE_TOLERANCE = 0.05  # labeling tools round, and let a box extend past the image's edge
MIN_POSE_FRACTION = 0.8  # of a dataset's rows; some keypoints lie outside their boxes
VISIBILITY_VALUES = {0, 1, 2}

Row = tuple[float, ...]  # the values after the class id


@dataclass(frozen=True)
class LabelSchema:
    """The meaning of the columns."""

    names: tuple[str, ...]  # by class id
    keypoint_value_count: int | None = None  # the product of `kpt_shape`
    has_polygons: bool = False  # whether `task` declares polygons or oriented boxes


def read_labels(
    path: Path, schema: LabelSchema, errors: list[str]
) -> tuple[list[Annotation], list[Row]]:
    """Parse the label file `path`. Repeated lines count once, as in Ultralytics.

    Returns:
        The valid annotations, and the rows that were read as polygons. The message for each
        invalid line is appended to `errors`.
    """
    lines, annotations, polygons = [], {}, []
    with collect_errors(errors), add_path_to_errors(path):
        lines = path.read_text("utf-8-sig").splitlines()
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        with collect_errors(errors, location):
            label, row = _parse_line(line, schema)
            if len(row) == 4:
                box = _convert_center_box(row)
            else:
                box = min(row[::2]), min(row[1::2]), max(row[::2]), max(row[1::2])
                polygons.append(row)
            annotations[label, row] = Annotation(location, label, box)
    return list(annotations.values()), polygons


def resemble_poses(rows: Sequence[Row]) -> bool:
    """Return whether the polygons `rows` of a dataset could also be boxes with keypoints."""
    if len({len(row) for row in rows}) != 1:
        return False
    is_pose = [_has_visibility_columns(row) or _has_points_inside_box(row) for row in rows]
    return fmean(is_pose) >= MIN_POSE_FRACTION


def _parse_line(line: str, schema: LabelSchema) -> tuple[str, Row]:
    """Return the class name, and the 4 values of a box or the vertices of a polygon."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        values = []
    row = tuple(values)
    if schema.keypoint_value_count and len(row) > 5:
        expected_count = 4 + schema.keypoint_value_count
        if not _is_complete(row, expected_count):
            raise ValueError(f"`kpt_shape` needs {expected_count + 1} columns, got {len(row) + 1}")
        row = row[:4]
    elif _is_complete(row, 4) or (_has_visibility_columns(row) and (len(row) % 2 or 2 in row)):
        row = row[:4]
    elif len(row) % 2 and schema.has_polygons and row[-1].is_integer():
        row = row[:-1]  # a track id
    if len(row) < 4 or len(row) % 2:
        raise ValueError(f"expected `class x_center y_center width height`, got {line[:80]!r}")
    if not (class_id.is_integer() and 0 <= class_id < len(schema.names)):
        raise ValueError(f"class id must be 0 to {len(schema.names) - 1}, got {class_id:g}")
    for value in row:
        if not -COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE:
            raise ValueError(f"coordinates must be normalized to [0, 1], got {value:g}")
    return schema.names[int(class_id)], row


def _is_complete(row: Row, value_count: int) -> bool:
    """Return whether `row` has `value_count` values, and then at most an integer track id."""
    return len(row) == value_count or (len(row) == value_count + 1 and row[-1].is_integer())


def _convert_center_box(row: Row) -> tuple[float, float, float, float]:
    x, y, width, height = row[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _has_visibility_columns(row: Row) -> bool:
    """Return whether the box in `row` is followed by keypoints of the form `x y visibility`."""
    return len(row) > 7 and len(row) % 3 == 1 and set(row[6::3]) <= VISIBILITY_VALUES


def _has_points_inside_box(row: Row) -> bool:
    x1, y1, x2, y2 = _convert_center_box(row)
    margin = COORDINATE_TOLERANCE
    if min(x1, y1) < -margin or max(x2, y2) > 1 + margin:
        return False
    points = [point for point in zip(row[4::2], row[5::2], strict=True) if any(point)]
    return all(
        x1 - margin <= x <= x2 + margin and y1 - margin <= y <= y2 + margin for x, y in points
    )
