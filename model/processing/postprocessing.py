"""Score thresholding and non-maximum suppression (NMS)."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from model.config import ModelConfig
from model.processing.preprocessing import ImageGeometry
from model.types import Candidates, Detections, PostprocessParams


def adapt_params(params: PostprocessParams, config: ModelConfig) -> PostprocessParams:
    """Disable NMS in `params` if `config` is end-to-end, unless it must merge several tiles."""
    return replace(params, iou=1) if config.end_to_end and params.tiles == 1 else params


def postprocess_candidates(
    candidates: Candidates, geometry: ImageGeometry, params: PostprocessParams
) -> Detections:
    """Turn one image's `candidates` (n, 4 + class_count) into detections in that image's pixels."""
    boxes = geometry.map_boxes_to_image(candidates[:, :4])
    return postprocess_predictions(boxes, candidates[:, 4:], params)


def postprocess_predictions(
    boxes: NDArray[np.float32], scores: NDArray[np.float32], params: PostprocessParams
) -> Detections:
    """Apply the score threshold, the class filter and per-class NMS to one image's candidates.

    Args:
        boxes: (n, 4) as x1, y1, x2, y2. Boxes with no area are discarded.
        scores: (n, class_count). A box can be detected as several classes.
        params: The thresholds, class filter and detection limit.

    Returns:
        At most `params.max_detections` detections, in descending score order.
    """
    mask = scores >= params.confidence
    if params.class_ids is not None:
        mask &= np.isin(np.arange(scores.shape[1]), params.class_ids)
    boxes_xywh = boxes.astype(np.float64)
    boxes_xywh[:, 2:] -= boxes[:, :2]
    if not (has_extent := boxes_xywh[:, 2:] > 0).all():  # a box was clipped to zero area
        mask &= has_extent.all(1, keepdims=True)
    box_indices, class_ids = mask.nonzero()
    values = scores[mask]

    # Only a higher score can suppress a box, so NMS on the top k is exact. Increase k as needed.
    top_k = 4 * params.max_detections
    while True:
        order = _topk_indices(values, top_k)
        keep = _batched_nms(boxes_xywh.take(box_indices[order], 0), class_ids[order], params.iou)
        if len(keep) >= params.max_detections or top_k >= len(values):
            break
        top_k *= 8
    order = order[keep[: params.max_detections]]
    rows = box_indices[order]
    return Detections(boxes.take(rows, 0), class_ids[order], values[order], scores.take(rows, 0))


def _topk_indices(values: NDArray[np.float32], top_k: int) -> NDArray[np.intp]:
    if top_k >= len(values):
        return (-values).argsort(kind="stable")
    indices = np.sort((-values).argpartition(top_k)[:top_k])
    return indices[(-values[indices]).argsort(kind="stable")]


def _batched_nms(
    boxes_xywh: NDArray[np.float64], class_ids: NDArray[np.intp], iou_threshold: float
) -> list[int]:
    """Return the indices that per-class NMS keeps, given `boxes_xywh` in descending score order."""
    keep = []
    for class_id in set(class_ids.tolist()):
        indices = (class_ids == class_id).nonzero()[0]
        ranks = range(len(indices), 0, -1)  # used as scores, since OpenCV discards a score of 0
        keep += indices[cv2.dnn.NMSBoxes(boxes_xywh[indices], ranks, 0, iou_threshold)].tolist()
    return sorted(keep)
