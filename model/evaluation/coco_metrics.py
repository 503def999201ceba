"""COCO average precision, computed by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from model.datasets.samples import Sample
from model.types import Detections

METRIC_NAMES = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


def compute_coco_ap(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, float]:
    """Compute `METRIC_NAMES` in percent, omitting object sizes that `samples` does not contain.

    `detections` has one entry per sample, whose class ids index `classes`. Difficult objects are
    marked as crowds, which is how COCO ignores an object.
    """
    ground_truth = [
        _build_record(image_index, classes.index(label), box, iscrowd=int(not is_evaluated))
        for image_index, sample in enumerate(samples)
        for label, box, is_evaluated in zip(
            sample.labels, sample.boxes, sample.evaluated_mask, strict=True
        )
    ]
    predictions = [
        _build_record(image_index, int(class_id), box, score=float(score))
        for image_index, result in enumerate(detections)
        for class_id, box, score in zip(result.class_ids, result.boxes, result.scores, strict=True)
    ]
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(
            _build_index(ground_truth, len(samples), len(classes)),
            _build_index(predictions, len(samples), len(classes)),
            "bbox",
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    metrics = zip(METRIC_NAMES, evaluation.stats, strict=False)
    return {name: 100 * float(value) for name, value in metrics if value >= 0}  # -1: no objects


def _build_record(
    image_index: int, class_id: int, box: NDArray[np.float32], **extra_fields: float
) -> dict[str, Any]:
    x, y, width, height = map(float, [*box[:2], *(box[2:] - box[:2])])
    geometry = {"bbox": [x, y, width, height], "area": width * height}
    return {"image_id": image_index, "category_id": class_id} | geometry | extra_fields


def _build_index(records: list[dict[str, Any]], image_count: int, class_count: int) -> COCO:
    index = COCO()
    index.dataset = {
        "images": [{"id": image_index} for image_index in range(image_count)],
        "categories": [{"id": class_id} for class_id in range(class_count)],
        "annotations": [record | {"id": record_id} for record_id, record in enumerate(records, 1)],
    }
    index.createIndex()
    return index
