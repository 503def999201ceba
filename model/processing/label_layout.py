"""Positioning labels next to their boxes. The demo page's `labels.js` follows the same rules."""

import numpy as np
from numpy.typing import NDArray

from model.types import Size

SMALL_BOX_AREA_RATIO = 5  # a label may overlap only boxes of at least this many times its area


class LabelLayout:
    """Places labels inside an image, so that none overlaps another label or a small box."""

    def __init__(self, boxes: NDArray[np.int_], image_size: Size) -> None:
        """`boxes` is (box_count, 4), as x1, y1, x2, y2 in the pixels of `image_size`."""
        self._image_size = image_size
        self._obstacles = boxes  # the boxes, then the placed labels
        self._areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)

    def place_label(self, box_index: int, label_size: Size) -> list[int] | None:
        """Reserve and return x1, y1, x2, y2 for a box's label, or None if no position is free."""
        width, height = label_size
        max_origin = np.subtract(self._image_size, label_size)
        if max_origin.min() < 0:
            return None
        x1, y1, x2, y2 = self._obstacles[box_index].tolist()
        # Above, below, right and left. Clipping moves a label inside a box at the image's edge.
        origins = np.array(
            [
                (x1, y1 - height),
                (x2 - width, y1 - height),
                (x1, y2),
                (x2 - width, y2),
                (x2, y1),
                (x1 - width, y1),
                (x1, y1),
            ]
        ).clip(0, max_origin)
        left, top = origins.T[..., None]
        obstacles = self._obstacles[self._areas < SMALL_BOX_AREA_RATIO * width * height].T
        overlaps_x = (left < obstacles[2]) & (left + width > obstacles[0])
        overlaps_y = (top < obstacles[3]) & (top + height > obstacles[1])
        free_origins = origins[~(overlaps_x & overlaps_y).any(1)]
        if not len(free_origins):
            return None
        x, y = free_origins[0].tolist()
        region = [x, y, x + width, y + height]
        self._obstacles = np.vstack([self._obstacles, region])
        self._areas = np.append(self._areas, 0)  # so that no later label may overlap it
        return region
