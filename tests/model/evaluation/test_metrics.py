from pathlib import Path

import numpy as np
import pytest

from model.datasets.samples import Sample
from model.evaluation.coco_metrics import compute_coco_ap
from model.evaluation.summary import summarize_metrics
from model.evaluation.voc_metrics import ClassResult, compute_threshold_metrics, evaluate_classes
from model.types import Detections

CLASSES = ["cat", "dog"]
FIRST, SECOND, DIFFICULT, BACKGROUND, IN_CROWD = ([x, 0, x + 10, 10] for x in (0, 20, 40, 60, 90))
SAMPLE = Sample(
    Path(),
    (200, 50),
    np.float32([FIRST, SECOND, DIFFICULT, [80, 0, 180, 50]]),
    ("cat",) * 4,
    difficult=np.array([False, False, True, False]),
    crowd=np.array([False, False, False, True]),
)
# Two ignored boxes, a true positive, its duplicate, a false positive and a true positive:
# precision is 1 at recall 1/2, and 1/2 at recall 1.
BOXES = np.float32([IN_CROWD, DIFFICULT, [0, 0, 10, 8], FIRST, BACKGROUND, SECOND])
SCORES = np.float32([0.95, 0.9, 0.8, 0.7, 0.6, 0.5])
DETECTIONS = Detections(BOXES, np.zeros(6, int), SCORES, SCORES[:, None])


@pytest.fixture
def results():
    return evaluate_classes([SAMPLE], [DETECTIONS], CLASSES)


def test_voc_ap_ignores_difficult_objects_crowds_and_absent_classes(results):
    assert list(results) == ["cat"]
    cat = results["cat"]
    assert (cat.object_count, cat.ap, cat.ap_all_points) == pytest.approx((2, 100 * 8.5 / 11, 75))


def test_threshold_metrics_exclude_detections_below_confidence(results):
    expected = {"precision": 1 / 3, "recall": 1 / 2, "mean_iou": 0.8}
    assert compute_threshold_metrics([results["cat"]], 0.55) == pytest.approx(expected)


def test_coco_ap_interpolates_at_101_recall_thresholds():
    metrics = compute_coco_ap([SAMPLE], [DETECTIONS], CLASSES)
    assert metrics["AP50"] == pytest.approx(100 * 76 / 101)
    assert "AP_large" not in metrics


def test_summary_averages_ap_over_classes(results):
    dog = ClassResult(object_count=1, scores=SCORES[:1], ious=np.float32([1]))
    summary = summarize_metrics(results | {"dog": dog}, 0.55)
    assert summary["classes"]["dog"] == {"objects": 1, "ap": 100, "ap_all_points": 100}
    expected_mean = {"objects": 3, "ap": 50 * 8.5 / 11 + 50, "ap_all_points": 87.5}
    assert summary["mean"] == pytest.approx(expected_mean)
    expected = {"confidence": 0.55, "precision": 2 / 4, "recall": 2 / 3, "mean_iou": 0.9}
    assert summary["threshold"] == pytest.approx(expected)
