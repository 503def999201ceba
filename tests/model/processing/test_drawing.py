import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from model.processing.drawing import MIN_FONT_SIZE, annotate, get_class_color
from model.processing.labels import render_label
from model.types import Detections

WHITE = 255, 255, 255
NAMES_WITH_GLYPHS = [
    "é",
    "è",
    "ł",
    "кот",
    "пёс",
    "γάτα",
    "猫",
    "犬",
    "飞",
    "ねこ",
    "개",
    "قطة",
    "חתול",
]
NAMES_WITHOUT_GLYPHS = ["แมว", "หมา", "🐱", "🐶", "a\nb", "a\0b", "\ud800"]


def make_detections(boxes):
    count = len(boxes)
    scores = np.linspace(0.9, 0.3, count, dtype=np.float32)
    return Detections(
        boxes=np.float32(boxes),
        scores=scores,
        class_ids=np.zeros(count, np.intp),
        class_scores=scores[:, None],
    )


def test_labels_leave_crowded_small_objects_visible():
    image = np.zeros((1080, 1920, 3), np.uint8)
    origins = [(x, y) for x in range(0, 600, 40) for y in range(0, 200, 30)]
    boxes = [(x, y, x + 30, y + 20) for x, y in origins]
    annotated = annotate(image, make_detections(boxes), ["car"])
    assert not any(annotated[y1 + 2 : y2 - 1, x1 + 2 : x2 - 1].any() for x1, y1, x2, y2 in boxes)
    assert annotated[205:215].any()  # the last row's labels


@pytest.mark.parametrize(
    "box", [(0, 0, 9, 9), (191, 0, 200, 9), (0, 91, 9, 100), (191, 91, 200, 100), (0, 0, 200, 100)]
)
def test_whole_label_is_drawn_at_the_edge(box):
    annotated = annotate(np.zeros((100, 200, 3), np.uint8), make_detections([box]), ["car"])
    label = render_label("car 90%", MIN_FONT_SIZE, get_class_color(0))
    assert (sliding_window_view(annotated, label.shape) == label).all((3, 4, 5)).any()


def test_label_wider_than_the_image_is_omitted():
    image, detections = np.zeros((99, 40, 3), np.uint8), make_detections([(0, 0, 40, 99)])
    assert not annotate(image, detections, ["motorbike"])[3:-3, 3:-3].any()


def test_every_class_name_is_drawn_differently():
    image = np.zeros((200, 400, 3), np.uint8)
    detections = make_detections([(10, 50, 390, 190)])
    names = [*NAMES_WITH_GLYPHS, *NAMES_WITHOUT_GLYPHS, "?", "???", "e"]
    assert len({annotate(image, detections, [name]).tobytes() for name in names}) == len(names)


@pytest.mark.parametrize("name", NAMES_WITH_GLYPHS)
def test_supported_script_is_drawn_as_glyphs_inside_the_label(name):
    label = render_label(name, 32, WHITE)
    assert label.shape[1] <= 33 * len(name) + 16  # a code point is three times as wide
    assert label.min() < 64
    assert (label[[0, -1]] == 255).all()
    assert (label[:, [0, -1]] == 255).all()


def test_character_without_glyph_is_drawn_as_code_point():
    assert np.array_equal(render_label("é แ", 20, WHITE), render_label("é [0E41]", 20, WHITE))
