from pathlib import Path

import pytest

from model.training.time_budget import limit_calibration_images


@pytest.mark.parametrize(("minutes", "expected_count"), [(60, 1024), (2, 16), (0.01, 8)])
def test_limit_calibration_images_subsamples_only_for_a_short_budget(
    resnet18_checkpoint, minutes, expected_count
):
    paths = [Path(str(index)) for index in range(1024)]
    selected = limit_calibration_images(paths, resnet18_checkpoint.config, 0.1, minutes)
    assert len(selected) == expected_count
