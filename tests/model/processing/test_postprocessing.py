import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model.processing.boxes import box_iou
from model.processing.postprocessing import postprocess_predictions
from model.types import PostprocessParams


def test_box_iou_matches_known_values():
    boxes = np.float32([[0, 0, 10, 10], [5, 0, 15, 10], [10, 10, 20, 20]])
    assert box_iou(boxes[:1], boxes)[0] == pytest.approx([1, 1 / 3, 0])


def reference_nms(boxes, scores, params):
    kept = []
    for score, row, class_id in sorted(
        ((score, *index) for index, score in np.ndenumerate(scores)), reverse=True
    ):
        kept_boxes = boxes[[kept_row for kept_row, kept_class in kept if kept_class == class_id]]
        if (
            score >= params.confidence
            and class_id in (params.class_ids or [class_id])
            and not (box_iou(boxes[[row]], kept_boxes) > params.iou).any()
        ):
            kept.append((row, class_id))
    return kept[: params.max_detections]


@given(
    st.integers(0, 2**32),
    st.integers(0, 40),
    st.builds(
        PostprocessParams,
        st.sampled_from([0, 0.25, 0.9, 1]),
        st.sampled_from([0, 0.3, 0.5, 1]),
        st.sampled_from([None, (0,), (1, 2)]),
        st.integers(1, 130),
    ),
)
def test_postprocessing_matches_reference_nms(seed, box_count, params):
    rng = np.random.default_rng(seed)
    top_left = rng.uniform(0, 60, (box_count, 2))
    boxes = np.hstack([top_left, top_left + rng.uniform(1, 60, (box_count, 2))]).astype(np.float32)
    scores = rng.random((box_count, 3), np.float32)
    actual, expected = (
        postprocess_predictions(boxes, scores, params),
        reference_nms(boxes, scores, params),
    )
    rows = [row for row, _ in expected]
    assert actual.class_ids.tolist() == [class_id for _, class_id in expected]
    assert np.array_equal(actual.boxes, boxes[rows])
    assert np.array_equal(actual.class_scores, scores[rows])
    assert actual.scores.tolist() == [scores[index] for index in expected]


def test_postprocessing_discards_zero_area_box():
    assert not len(
        postprocess_predictions(
            np.float32([[5, 0, 5, 9]]), np.float32([[1]]), PostprocessParams()
        ).boxes
    )
