"""An estimate, without labels, of the mAP that an approximation of a model loses."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from model.evaluation.voc_metrics import MATCH_IOU
from model.processing.boxes import box_iou
from model.types import Detections

MIN_REFERENCE_SCORE = 0.05  # below it, boxes are too unstable to stand for objects


def count_expected_objects(reference: Sequence[Detections]) -> float:
    """Count each detection in `reference` as an object with a probability equal to its score."""
    return sum(float(_get_probabilities(detections).sum()) for detections in reference)


def estimate_map_loss(reference: Sequence[Detections], actual: Sequence[Detections]) -> float:
    """Estimate the mAP of `reference` minus that of `actual`, in points. Each has one per image.

    The ground truth is the expected objects of `reference`, of which there must be some. Each
    class is weighted by its number of them.
    """
    loss = _sum_precisions(reference, reference) - _sum_precisions(reference, actual)
    return 100 * loss / count_expected_objects(reference)


def _get_probabilities(detections: Detections) -> NDArray[np.float32]:
    return np.where(detections.scores >= MIN_REFERENCE_SCORE, detections.scores, 0)


def _sum_precisions(reference: Sequence[Detections], actual: Sequence[Detections]) -> float:
    """Return the expected sum of the precisions at which `actual` finds the objects."""
    rows_by_class = defaultdict(list)
    for expected, detections in zip(reference, actual, strict=True):
        probabilities = _get_probabilities(expected)
        ious = box_iou(detections.boxes, expected.boxes)
        ious[(detections.class_ids[:, None] != expected.class_ids) | (probabilities == 0)] = 0
        for class_id, score, row in zip(detections.class_ids, detections.scores, ious, strict=True):
            probability = 0.0
            if row.max(initial=0) >= MATCH_IOU:
                index = row.argmax()
                probability, ious[:, index] = probabilities[index], 0  # an object matches once
            rows_by_class[class_id].append((score, probability))
    total = 0.0
    for rows in rows_by_class.values():
        matches = np.array(sorted(rows, reverse=True))[:, 1]
        # Given that a detection is a true positive, it adds 1 to those before it.
        true_positive_counts = matches.cumsum() - matches + 1
        total += float(matches @ (true_positive_counts / np.arange(1, len(rows) + 1)))
    return total
