"""Average precision (AP) as the PASCAL VOC challenge defines it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from model.datasets.samples import Sample
from model.processing.boxes import box_intersection, box_iou
from model.types import Detections, PostprocessParams

MATCH_IOU = 0.5


def get_evaluation_params(class_ids: tuple[int, ...] | None = None) -> PostprocessParams:
    """Return parameters that keep nearly every box of `class_ids` (None: all), as AP requires."""
    return PostprocessParams(confidence=0.003, iou=0.5, class_ids=class_ids, max_detections=300)


@dataclass(frozen=True)
class ClassResult:
    """The detections of one class. Arrays are (detection_count,), by descending score."""

    object_count: int
    scores: NDArray[np.float32]
    ious: NDArray[np.float32]  # with the matched object; zero for a false positive

    @property
    def recall(self) -> NDArray[np.float64]:
        return np.cumsum(self.ious > 0) / self.object_count

    @property
    def precision(self) -> NDArray[np.float64]:
        return np.cumsum(self.ious > 0) / np.arange(1, len(self.ious) + 1)

    @property
    def ap(self) -> float:
        """VOC2007's AP in percent: the mean interpolated precision at 11 recall thresholds."""
        # Compare integers, since 3 / 10 < 0.1 * 3 in floating point.
        indices = np.searchsorted(np.cumsum(self.ious > 0) * 10, np.arange(11) * self.object_count)
        return 100 * float(np.append(self._compute_precision_envelope(), 0.0)[indices].mean())

    @property
    def ap_all_points(self) -> float:
        """VOC2010's AP in percent: the area under the interpolated precision-recall curve."""
        precisions = self._compute_precision_envelope()[self.ious > 0]
        return 100 * float(precisions.sum()) / self.object_count

    def _compute_precision_envelope(self) -> NDArray[np.float64]:
        return np.maximum.accumulate(self.precision[::-1])[::-1]


def compute_threshold_metrics(
    results: Sequence[ClassResult], confidence: float
) -> dict[str, float]:
    """Compute `precision`, `recall` and the true positives' `mean_iou`, each in [0, 1].

    The detections of all `results` with a score of at least `confidence` are pooled.
    """
    ious = np.concatenate([result.ious[result.scores >= confidence] for result in results])
    true_positive_count = int(np.count_nonzero(ious))
    return {
        "precision": true_positive_count / max(1, len(ious)),
        "recall": true_positive_count / sum(result.object_count for result in results),
        "mean_iou": float(ious.sum()) / max(1, true_positive_count),
    }


def evaluate_classes(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, ClassResult]:
    """Match detections to the ground truth, class by class.

    Args:
        samples: The ground truth. Every label must be in `classes`.
        detections: One entry per sample, sorted by descending score.
        classes: The class names that the detections' class ids index.

    Returns:
        The result of each class that has an evaluated object, in the order of `classes`.
    """
    object_counts: dict[str, int] = defaultdict(int)
    matches = defaultdict(list)  # by class name: per image, scores and IoUs as (2, detection_count)
    for sample, predictions in zip(samples, detections, strict=True):
        for name in {*sample.labels, *(classes[class_id] for class_id in predictions.class_ids)}:
            ground_truth = sample.filter_classes([name])
            class_mask = predictions.class_ids == classes.index(name)
            object_counts[name] += int(ground_truth.evaluated_mask.sum())
            ious, keep = _match_boxes(predictions.boxes[class_mask], ground_truth)
            matches[name].append(np.stack([predictions.scores[class_mask], ious])[:, keep])
    results = {}
    for name in filter(object_counts.get, classes):
        scores, ious = np.concatenate(matches[name], 1)
        order = np.argsort(-scores, kind="stable")
        results[name] = ClassResult(object_counts[name], scores[order], ious[order])
    return results


def _match_boxes(
    boxes: NDArray[np.float32], ground_truth: Sample
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Match `boxes` (box_count, 4), sorted by descending score, to the objects of one class.

    Only the first box that matches an object is a true positive. A box is ignored if it matches a
    difficult object, or if it is unmatched and at least half of it lies inside a crowd box.

    Returns:
        The IoU of each true positive (zero otherwise) and a mask of the boxes that are not
        ignored, both (box_count,).
    """
    ious, keep = np.zeros(len(boxes), np.float32), np.ones(len(boxes), np.bool_)
    non_crowd = ~ground_truth.crowd
    if len(boxes) and non_crowd.any():
        iou_matrix = box_iou(boxes, ground_truth.boxes[non_crowd])
        object_indices, is_match = iou_matrix.argmax(1), iou_matrix.max(1) >= MATCH_IOU
        _, first_indices = np.unique(object_indices[is_match], return_index=True)
        true_positives = np.flatnonzero(is_match)[first_indices]
        ious[true_positives] = iou_matrix[true_positives].max(1)
        keep = ~(is_match & ground_truth.difficult[non_crowd][object_indices])
    if ground_truth.crowd.any():
        crowd_areas = box_intersection(boxes, ground_truth.boxes[ground_truth.crowd]).max(1)
        keep &= (ious > 0) | (crowd_areas < MATCH_IOU * (boxes[:, 2:] - boxes[:, :2]).prod(1))
    return ious, keep
