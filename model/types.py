"""The array and result types that all layers share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ImageArray = NDArray[np.uint8]  # (height, width, 3)
Size = tuple[int, int]  # width, height
Region = tuple[float, float, float, float]  # x1, y1, x2, y2 in the oriented image's pixels
Candidates = NDArray[np.float32]  # (batch_size, candidate_count, 4 + class_count)


@dataclass(frozen=True, slots=True)
class PostprocessParams:
    """The score threshold, NMS IoU threshold, class filter (None for all) and detection limit.

    `tiles` and `roi` select the network inputs whose candidates are merged; see `preprocess_tiles`.
    """

    confidence: float = 0.25
    iou: float = 0.5
    class_ids: tuple[int, ...] | None = None
    max_detections: int = 100
    tiles: int = 1
    roi: Region | None = None


@dataclass(frozen=True, slots=True)
class Detections:
    """One image's detections, in descending score order."""

    boxes: NDArray[np.float32]  # (n, 4): x1, y1, x2, y2
    class_ids: NDArray[np.intp]  # (n,)
    scores: NDArray[np.float32]  # (n,)
    class_scores: NDArray[np.float32]  # (n, class_count)
