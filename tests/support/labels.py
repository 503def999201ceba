"""Assertions on the positions of labels."""

import numpy as np

TOLERANCE = 0.1  # in pixels; browsers round positions


def assert_labels_are_clear(labels, boxes, bounds):
    """Each of `labels` is inside `bounds`, and overlaps no other and none of `boxes` (all xyxy)."""
    labels = np.array(labels)
    assert (labels[:, :2] > np.subtract(bounds[:2], TOLERANCE)).all()
    assert (labels[:, 2:] < np.add(bounds[2:], TOLERANCE)).all()
    others = np.vstack([labels, boxes])
    top_left = np.maximum(labels[:, None, :2], others[:, :2])
    bottom_right = np.minimum(labels[:, None, 2:], others[:, 2:])
    overlaps = (bottom_right - top_left > TOLERANCE).all(2)
    assert np.array_equal(overlaps, np.eye(*overlaps.shape, dtype=bool))
