from dataclasses import replace

import numpy as np
import pytest
import torch

from model.engines.eager import EagerEngine
from model.files import SAMPLE_IMAGE_PATH
from model.processing.preprocessing import preprocess_image
from model.training.pruning import (
    KERNEL_AREA,
    _select_and_refit_channels,
    get_residual_blocks,
    prune_channels,
)


def test_pruning_removes_redundant_channel_and_preserves_output():
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(3, KERNEL_AREA, 2000, generator=generator),
        torch.randn(5, 3, KERNEL_AREA, generator=generator),
    )
    x[2], weight[:, 1] = x[0], weight[:, 1] / 2  # magnitude pruning would remove channel 1
    x, weight = x.flatten(0, 1), weight.flatten(1)
    keep, refitted = _select_and_refit_channels(weight, torch.ones(5, 1), x.cov(), 2)
    assert keep.tolist() in ([True, True, False], [False, True, True])
    kept_columns = keep.repeat_interleave(KERNEL_AREA)
    assert (refitted[:, kept_columns] @ x[kept_columns] - weight @ x).norm() < 0.02 * (
        weight @ x
    ).norm()


def test_prune_channels_preserves_the_top_detection(resnet18_checkpoint):
    model = resnet18_checkpoint.with_shapes([(160, 160)])
    inner = tuple(
        block.width * 3 // 4 for block in get_residual_blocks(model.build_network()).values()
    )
    config = model.config.model_copy(update={"inner": inner})
    pruned = replace(
        model, config=config, weights=prune_channels(model, inner, [SAMPLE_IMAGE_PATH])
    )
    pixels = preprocess_image(SAMPLE_IMAGE_PATH.read_bytes(), config).pixels
    expected, actual = (EagerEngine(x).run([pixels])[0] for x in (model, pruned))
    top_index = expected[:, 4:].max(1).argmax()
    assert expected[top_index, 4:].max() > 0.4
    assert actual[top_index, 4:] == pytest.approx(expected[top_index, 4:], abs=0.1)
    assert np.abs(actual - expected)[top_index, :4].max() < 5
