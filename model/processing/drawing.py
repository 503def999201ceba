"""Drawing labeled boxes on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache, partial

import cv2
import numpy as np
import simplejpeg

from model.processing.decoding import PROCESS_MEMORY_BUDGET, decode_image
from model.processing.label_layout import LabelLayout
from model.processing.labels import render_label
from model.processing.memory_budget import MemoryBudget
from model.processing.preprocessing import limit_size
from model.types import Detections, ImageArray

MAX_IMAGE_SIDE = 4096  # fits a 12-megapixel image; larger images are downscaled
MIN_FONT_SIZE = 11

# Only for an image's minimum font size: such labels are the most frequent, and take little memory.
_render_cached_label = lru_cache(maxsize=512)(render_label)


def get_class_color(class_id: int) -> tuple[int, int, int]:
    """Return the RGB color of `class_id`, which is light enough for black text.

    Hues are spaced by the golden angle. The demo page's `getClassColor` uses the same formula.
    """
    red, green, blue = colorsys.hls_to_rgb(class_id * 137.508 % 360 / 360, 0.66, 0.9)
    return round(red * 255), round(green * 255), round(blue * 255)


def annotate(
    source: bytes | ImageArray,
    detections: Detections,
    class_names: Sequence[str],
    memory_budget: MemoryBudget = PROCESS_MEMORY_BUDGET,
) -> ImageArray:
    """Draw `detections` on a copy of an image, with lines and text in proportion to each box.

    A label is omitted if `LabelLayout` finds no position for it; higher scores go first.

    Args:
        source: An encoded image, or an RGB array shaped (height, width, 3).
        detections: Boxes in the pixels of the EXIF-oriented image.
        class_names: Labels, indexed by class id.

    Returns:
        EXIF-oriented RGB pixels (height, width, 3), at most `MAX_IMAGE_SIDE` on each side.

    Raises:
        ImageError: `source` cannot be decoded.
    """
    pixels, size = decode_image(source, partial(limit_size, MAX_IMAGE_SIDE), memory_budget)
    canvas, (height, width) = pixels.copy(), pixels.shape[:2]
    image_side = (width * height) ** 0.5
    boxes = (detections.boxes * (max(width, height) / max(size))).round().astype(int)
    box_sides = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1) ** 0.5
    line_widths = (box_sides / 30).clip(image_side / 1000, max(2, image_side / 220))
    min_font_size = max(MIN_FONT_SIZE, round(image_side / 100))
    font_sizes = np.minimum(box_sides / 6, image_side / 32).round().clip(min_font_size)
    colors = list(map(get_class_color, detections.class_ids.tolist()))
    for index in reversed(range(len(boxes))):  # the highest score is drawn last
        x1, y1, x2, y2 = boxes[index].tolist()
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colors[index], max(1, round(line_widths[index])))
    layout = LabelLayout(boxes, (width, height))
    for index, class_id in enumerate(detections.class_ids.tolist()):
        text = f"{class_names[class_id]} {detections.scores[index]:.0%}"
        for font_size in sorted({int(font_sizes[index]), min_font_size}, reverse=True):
            render = _render_cached_label if font_size == min_font_size else render_label
            label = render(text, font_size, colors[index])
            if region := layout.place_label(index, (label.shape[1], label.shape[0])):
                left, top, right, bottom = region
                canvas[top:bottom, left:right] = label
                break
    return canvas


def encode_jpeg(pixels: ImageArray) -> bytes:
    """Encode RGB `pixels` (height, width, 3) at quality 90, with 4:2:0 chroma subsampling."""
    encoded: bytes = simplejpeg.encode_jpeg(pixels, quality=90, colorsubsampling="420")
    return encoded
