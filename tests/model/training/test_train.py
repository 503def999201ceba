import time
from dataclasses import replace

import pytest
import torch

from model import checkpoint, darknet_layers
from model.errors import YolodError
from model.networks.darknet_configs import DARKNET_NETWORKS, build_darknet_config
from model.training.state import TrainingState
from model.training.train import fit_model
from model.training.trainer import Trainer
from model.training.validation import evaluate_accuracy
from tests.support.training import SINGLE_PROCESS, make_plan


@pytest.fixture
def state_path(tmp_path):
    return tmp_path / "pets.resume"


class InterruptedTrainer(Trainer):
    step_count = 0

    def train_step(self, batch, lr_factor):
        self.step_count += 1
        if self.step_count == 3:
            raise KeyboardInterrupt
        return super().train_step(batch, lr_factor)


class DegradingTrainer(Trainer):
    step_count = 0

    def train_step(self, batch, lr_factor):
        self.step_count += 1
        if self.step_count == 2:  # shrink every box to a point
            self.get_weights()["output.bias"][2:4] = -8
        return super().train_step(batch, lr_factor)


@pytest.mark.parametrize("flags", [{"multi_scale": True, "loss": "classic"}, {"mosaic": True}])
def test_fit_model_overfits_two_images(split_path, small_model_path, state_path, flags):
    plan = make_plan(split_path, start=small_model_path, epochs=90, rate=1e-3, freeze=5, **flags)
    model, _ = fit_model(plan, SINGLE_PROCESS, state_path)
    assert evaluate_accuracy(model, plan.training.samples, "cpu").mean_ap > 90


def narrow_layer(layer):
    for field in ("filters", "output"):
        if hasattr(layer, field):
            return layer.model_copy(update={field: max(16, getattr(layer, field) // 32)})
    if isinstance(layer, darknet_layers.Dropout):
        return darknet_layers.Dropout(probability=0)
    return layer


@pytest.mark.parametrize("network", DARKNET_NETWORKS)
def test_fit_model_overfits_two_images_with_a_narrowed_darknet(split_path, state_path, network):
    rate, epochs = (5e-4, 300) if network == "yolov1" else (2e-2, 60)  # yolov1 has no batch norm
    plan = make_plan(split_path, network=network, no_augment=True, epochs=epochs, rate=rate)
    classes, size = plan.model_config.classes, 128 if network == "yolov1" else 64
    layers = tuple(map(narrow_layer, plan.model_config.layers))
    layers = darknet_layers.resize_output_layers(layers, len(classes))
    config = build_darknet_config("narrow", network, classes, layers, (size, size))
    model, _ = fit_model(replace(plan, model_config=config), SINGLE_PROCESS, state_path)
    assert evaluate_accuracy(model, plan.training.samples, "cpu").mean_ap > 90


def test_fit_model_does_not_update_frozen_stages(split_path, resnet18_checkpoint, state_path):
    plan = make_plan(split_path, size=64, epochs=1, freeze=4, rate=0.1)
    weights = fit_model(plan, SINGLE_PROCESS, state_path)[0].weights
    unchanged = {k for k, v in resnet18_checkpoint.weights.items() if torch.equal(v, weights[k])}
    assert unchanged == {key for key in weights if key.startswith("backbone") and key[9] < "4"}


@pytest.mark.parametrize(("flags", "stores_backbone"), [({}, False), ({"freeze": 4}, True)])
def test_model_file_omits_only_an_unchanged_hub_backbone(
    split_path, resnet50, state_path, tmp_path, flags, stores_backbone
):
    plan = make_plan(split_path, network="yolov1-resnet50", size=64, epochs=1, **flags)
    path, key = tmp_path / "pets", "backbone.4.2.third.norm.bias"
    checkpoint.save(fit_model(plan, SINGLE_PROCESS, state_path)[0], path)
    assert (path.stat().st_size > 40e6) == stores_backbone
    assert torch.equal(checkpoint.load(path).weights[key], resnet50.weights[key]) != stores_backbone


def test_fit_model_returns_the_weights_with_the_best_validation_map(split_path, state_path):
    plan = make_plan(split_path, val=split_path, size=256, epochs=2, freeze=5)
    model, state = fit_model(plan, SINGLE_PROCESS, state_path, trainer_class=DegradingTrainer)
    assert state.weights["output.bias"][2] < -4 < model.weights["output.bias"][2]


@pytest.mark.parametrize("use_teacher", [False, True])
def test_fit_model_resumes_to_identical_weights(
    split_path, small_model_path, state_path, tmp_path, use_teacher
):
    teacher = small_model_path if use_teacher else None
    plan = make_plan(split_path, start=small_model_path, teacher=teacher, epochs=4, freeze=5)
    expected, _ = fit_model(plan, SINGLE_PROCESS, tmp_path / "uninterrupted.resume")
    with pytest.raises(KeyboardInterrupt):
        fit_model(
            plan, SINGLE_PROCESS, state_path, trainer_class=InterruptedTrainer, save_interval=0
        )
    assert TrainingState.load(state_path, {}).step == 2
    with pytest.raises(YolodError, match="different seed"):
        fit_model(replace(plan, config=replace(plan.config, seed=1)), SINGLE_PROCESS, state_path)
    # Only two steps remain, so this trainer raises only if the run restarts.
    actual, _ = fit_model(plan, SINGLE_PROCESS, state_path, trainer_class=InterruptedTrainer)
    assert actual.compute_sha256() == expected.compute_sha256()


def test_fit_model_stops_at_the_time_budget(split_path, small_model_path, state_path):
    plan = make_plan(split_path, start=small_model_path, epochs=1e9, minutes=1e-9)
    assert fit_model(plan, SINGLE_PROCESS, state_path)[1].step == 1


def test_fit_model_trains_only_until_the_deadline(split_path, small_model_path, state_path):
    plan = make_plan(split_path, start=small_model_path, epochs=1, minutes=100)
    _, state = fit_model(plan, SINGLE_PROCESS, state_path, deadline=time.monotonic() + 3000)
    assert 1500 < state.time_limit_seconds < 3000
    _, resumed_state = fit_model(plan, SINGLE_PROCESS, state_path, deadline=0)
    assert resumed_state.time_limit_seconds == state.time_limit_seconds
