from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ImageOps

from model import datasets
from model.training.dataloader import BatchDataset, BatchKey
from model.training.distillation import pool_features_to_grid, precompute_teacher_features
from model.training.initialization import initialize_weights
from model.training.trainer import Trainer
from tests.support.images import ASTRONAUT, encode_image, write_voc
from tests.support.training import SINGLE_PROCESS, make_plan


def test_pool_features_to_grid_averages_by_box_area():
    boxes = np.float32([[16, 0, 20, 4], [20, 0, 32, 4], [0, 16, 16, 32]])
    pooled = pool_features_to_grid(boxes, torch.tensor([[8.0], [4], [7]]), (32, 32), 16)
    assert pooled.flatten().tolist() == [0, 5, 7, 0]


@pytest.mark.parametrize("int8", [True, False])
def test_teacher_features_cover_the_image_and_are_flip_equivariant(
    resnet18_checkpoint, tmp_path, int8
):
    square = ASTRONAUT.resize((128, 128))
    images = square, ImageOps.mirror(square), ASTRONAUT.crop((0, 0, 500, 100))
    split_path = write_voc(
        tmp_path, [(encode_image(image, "PNG"), [("cat", 1, 1, 9, 9)]) for image in images]
    )
    samples = datasets.load_dataset([split_path], "train").samples
    teacher = resnet18_checkpoint.with_shapes([(128, 128)])
    teacher = teacher if int8 else replace(teacher, activation_ranges={})
    original, mirrored, strip = precompute_teacher_features(teacher, samples, SINGLE_PROCESS)
    flipped = mirrored.features.view(8, 8, -1).flip(1).flatten(0, 1)
    torch.testing.assert_close(original.features, flipped, atol=0.02, rtol=0)
    assert 0.3 < original.features.var(0).mean() < 3
    areas = (strip.boxes[:, 2:] - strip.boxes[:, :2]).prod(1)
    assert (areas.sum(), areas.min() > 0) == (pytest.approx(500 * 100), True)
    assert len(strip.features) == len(areas)


def test_distillation_loss_decreases_with_a_larger_teacher(split_path, small_model_path, resnet50):
    plan = make_plan(
        split_path, start=small_model_path, teacher="resnet50", no_augment=True, rate=1e-3
    )
    samples, model_config = plan.training.samples, plan.model_config
    teacher = replace(resnet50.with_shapes([(128, 128)]), activation_ranges={})
    features = precompute_teacher_features(teacher, samples, SINGLE_PROCESS)
    dataset = BatchDataset(samples, model_config, plan.config, SINGLE_PROCESS, features)
    weights, batch = initialize_weights(model_config, plan.start, []), dataset[BatchKey(0, 0)]
    trainer = Trainer(model_config, weights, plan.config, SINGLE_PROCESS)
    losses = [float(trainer.train_step(batch, 1)[3]) for _ in range(30)]
    assert losses[-1] < losses[0] / 3
