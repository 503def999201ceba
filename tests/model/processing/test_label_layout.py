import numpy as np

from model.processing.label_layout import LabelLayout
from tests.support.labels import assert_labels_are_clear


def test_labels_stay_inside_the_image_and_clear_of_small_boxes_and_each_other():
    generator = np.random.default_rng(0)
    origins = generator.integers(0, (640, 360), (150, 2))
    boxes = np.hstack(
        [origins, np.minimum(origins + generator.integers(1, 40, (150, 2)), (640, 360))]
    )
    layout = LabelLayout(boxes, (640, 360))
    labels = [label for index in range(150) if (label := layout.place_label(index, (50, 15)))]
    assert 40 < len(labels) < 150
    assert_labels_are_clear(labels, boxes, (0, 0, 640, 360))


def test_label_goes_above_its_box_and_then_below():
    layout = LabelLayout(np.array([[10, 20, 60, 30]] * 2), (100, 100))
    assert layout.place_label(0, (50, 15)) == [10, 5, 60, 20]
    assert layout.place_label(1, (50, 15)) == [10, 30, 60, 45]
