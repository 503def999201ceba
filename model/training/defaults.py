"""The default batch size, run length and input size, derived from the training data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from model.datasets.samples import Sample
from model.types import Size

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 6, 24  # batch norm's statistics are too noisy below the minimum
TARGET_STEPS_PER_EPOCH = 32
MIN_STEPS_NEW_CLASSES, MIN_STEPS_KNOWN_CLASSES = 600, 100
# Small datasets get fewer epochs, so that their runs stay close to the minimum step count.
LARGE_DATASET_EPOCHS, LARGE_DATASET_IMAGES = 24, 384
SMALL_OBJECT_SIDE = 24  # input pixels: 1.5 grid cells of a ResNet
SMALL_OBJECT_INPUT_WIDTH = 416  # as --size; the bundled ResNet-18 loses large objects above it


def choose_batch_size(image_count: int, world_size: int) -> int:
    """Return the batch size of each of `world_size` processes for `image_count` images."""
    batch_size = image_count // (TARGET_STEPS_PER_EPOCH * world_size)
    return min(max(batch_size, MIN_BATCH_SIZE), MAX_BATCH_SIZE)


def choose_epochs(image_count: int, images_per_step: int, *, has_new_classes: bool) -> int:
    """Return enough epochs over `image_count` images to reach the minimum step count."""
    min_steps = MIN_STEPS_NEW_CLASSES if has_new_classes else MIN_STEPS_KNOWN_CLASSES
    steps_per_epoch = math.ceil(image_count / images_per_step)
    min_epochs = LARGE_DATASET_EPOCHS * min(1, image_count / LARGE_DATASET_IMAGES)
    return round(max(min_steps / steps_per_epoch, min_epochs))


def has_small_objects(samples: Sequence[Sample], input_size: Size) -> bool:
    """Return whether some class's median object is below `SMALL_OBJECT_SIDE` in the input.

    An object's side is the square root of its area, in an image that is reduced to the area of
    `input_size`. Images that need no reduction do not count: a larger input would add no detail.
    """
    sides_by_class = defaultdict(list)
    for sample in samples:
        area_ratio = math.prod(input_size) / math.prod(sample.size)
        areas = (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1)
        for label, area in zip(sample.labels, areas, strict=True):
            side = math.sqrt(area * area_ratio) if area_ratio < 1 else math.inf
            sides_by_class[label].append(side)
    return any(median(sides) < SMALL_OBJECT_SIDE for sides in sides_by_class.values())
