"""Intersection and IoU of boxes."""

import numpy as np
from numpy.typing import NDArray


def box_intersection(
    boxes1: NDArray[np.float32], boxes2: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the pairwise intersection areas (n, m) of xyxy `boxes1` (n, 4) and `boxes2` (m, 4)."""
    top_left = np.maximum(boxes1[:, None, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, None, 2:], boxes2[:, 2:])
    area: NDArray[np.float32] = (bottom_right - top_left).clip(0).prod(2)
    return area


def box_iou(boxes1: NDArray[np.float32], boxes2: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the pairwise IoU (n, m) of non-empty xyxy `boxes1` (n, 4) and `boxes2` (m, 4)."""
    intersection = box_intersection(boxes1, boxes2)
    area1, area2 = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (boxes1, boxes2))
    iou: NDArray[np.float32] = intersection / (area1[:, None] + area2 - intersection)
    return iou
