import numpy as np
import pytest

from model.evaluation.map_estimate import count_expected_objects, estimate_map_loss
from model.types import Detections


def make_detections(*rows):
    """Each row is (left edge of a 10x10 box, class id, score)."""
    lefts, class_ids, scores = np.float32(rows).reshape(-1, 3).T
    boxes = np.float32(lefts[:, None] * (1, 0, 1, 0) + (0, 0, 10, 10))
    return Detections(boxes, class_ids.astype(np.intp), scores, scores[:, None])


REFERENCE = [make_detections((0, 0, 1), (20, 0, 0.5), (40, 0, 0.01)), make_detections()]


def test_expected_object_count_sums_scores_above_minimum():
    assert count_expected_objects(REFERENCE) == 1.5


@pytest.mark.parametrize(
    ("rows", "expected_loss"),
    [
        ([(1, 0, 0.9), (21, 0, 0.4)], 0),
        ([(0, 0, 1)], 100 / 3),
        ([(0, 0, 1), (20, 1, 0.5)], 100 / 3),
        ([(20, 0, 0.9), (0, 0, 0.8)], 100 / 6),
        ([(0, 0, 1), (1, 0, 0.9), (20, 0, 0.5)], 100 / 9),
        ([], 100),
    ],
    ids=["same ranking", "missed", "wrong class", "reordered", "duplicate", "empty"],
)
def test_map_loss_matches_expected_value(rows, expected_loss):
    actual = [make_detections(*rows), make_detections()]
    assert estimate_map_loss(REFERENCE, actual) == pytest.approx(expected_loss, abs=1e-4)
