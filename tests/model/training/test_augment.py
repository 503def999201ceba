import numpy as np
import pytest

from model.config import ModelConfig
from model.training.augment import Example, apply_mixup, apply_mosaic, augment_example

CONFIG = ModelConfig(name="", network="", classes=("",), shapes=((384, 288),), padding=(0, 0, 0))


def make_white_box_example(class_id):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[70:120, 90:170] = 255
    return Example(pixels, np.float32([[90, 70, 170, 120, class_id]]), np.empty((0, 5), np.float32))


@pytest.mark.parametrize("seed", range(12))
def test_augment_example_transforms_boxes_with_pixels(seed):
    config = CONFIG.model_copy(update={"resize": ("letterbox", "stretch")[seed % 2]})
    rng = np.random.default_rng(seed)
    example = augment_example(make_white_box_example(3), (256, 192), config, rng)
    y, x = (example.pixels[..., 1] > 128).nonzero()
    expected = [x.min(), y.min(), x.max() + 1, y.max() + 1, 3]
    assert example.targets.tolist() == [pytest.approx(expected, abs=1)]


@pytest.mark.parametrize("seed", range(6))
def test_mosaic_boxes_cover_their_objects_and_mixup_keeps_all(seed):
    examples = list(map(make_white_box_example, range(4)))
    mosaic = apply_mosaic(examples, (256, 192), CONFIG, np.random.default_rng(seed))
    assert len(set(mosaic.targets[:, 4])) == len(mosaic.targets) >= 2
    for left, top, right, bottom, _ in mosaic.targets.astype(int):
        assert (mosaic.pixels[top + 2 : bottom - 1, left + 2 : right - 1, 1] > 128).all()
    assert len(apply_mixup(mosaic, mosaic).targets) == 2 * len(mosaic.targets)
