import pytest

from model.training.config import compute_lr_factor
from model.training.defaults import choose_batch_size, choose_epochs


@pytest.mark.parametrize(
    ("image_count", "world_size", "expected"),
    [(2, 1, 6), (263, 1, 8), (1000, 1, 24), (1000, 4, 7), (100_000, 4, 24)],
)
def test_choose_batch_size_grows_with_images_per_process(image_count, world_size, expected):
    assert choose_batch_size(image_count, world_size) == expected


@pytest.mark.parametrize(
    ("image_count", "images_per_step", "has_new_classes", "expected"),
    [(1, 6, True, 600), (24, 6, True, 150), (24, 6, False, 25), (9000, 24, True, 24)],
)
def test_choose_epochs_reaches_the_minimum_step_count(
    image_count, images_per_step, has_new_classes, expected
):
    assert choose_epochs(image_count, images_per_step, has_new_classes=has_new_classes) == expected


@pytest.mark.parametrize(("step_count", "expected_step"), [(24, 3), (100, 10), (10_000, 59)])
def test_compute_lr_factor_reaches_the_peak_in_short_and_long_runs(step_count, expected_step):
    factors = [compute_lr_factor(step, step / step_count) for step in range(step_count)]
    assert factors.index(1) == expected_step
