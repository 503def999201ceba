"""A complete training run, from labeled images to a calibrated model file."""

import hashlib
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from model import checkpoint
from model.checkpoint import Checkpoint
from model.datasets.samples import Sample
from model.engines.factory import try_calibrate_int8
from model.engines.quantization import count_calibration_inputs
from model.files import prepare_output_paths
from model.training.config import TrainingOptions
from model.training.dataloader import BatchDataset
from model.training.distillation import precompute_teacher_features
from model.training.distributed import DistributedContext, init_distributed
from model.training.initialization import initialize_weights
from model.training.loop import SAVE_INTERVAL_SECONDS, run_training_loop
from model.training.plots import plot_training_curves
from model.training.policy import TrainingPlan, build_plan
from model.training.state import TrainingState
from model.training.time_budget import (
    ENGINE_BUILD_SECONDS,
    limit_calibration_images,
    measure_seconds_per_image,
)
from model.training.trainer import Trainer
from model.training.validation import Accuracy, evaluate_accuracy, format_summary

MIN_TRAINING_FRACTION = 0.25  # of --minutes, even if the command then exceeds it
MAX_TRAINING_EVALUATION_IMAGES = 32


def train_model(options: TrainingOptions, start_time: float) -> None:
    """Train a model, and write it to `options.out` with a plot of its curves. Logs to stderr.

    `options.minutes` counts from `start_time`, a value of `time.monotonic`.

    Raises:
        YolodError: An option or an input file is invalid, an output exists, or training diverges.
    """
    output_path = options.out
    curves_path = output_path.with_name(f"{output_path.stem}-curves.png")
    state_path = output_path.with_name(f"{output_path.name}.resume")
    with init_distributed(options.device) as context:
        if context.is_main_process:
            prepare_output_paths(output_path, curves_path, overwrite=options.overwrite)
        plan = build_plan(options, context.world_size)
        if context.is_main_process:
            print(_format_plan(plan, context), file=sys.stderr)
        image_paths: Sequence[Path] = [sample.image_path for sample in plan.training.samples]
        evaluation_samples = plan.validation.samples or _select_training_evaluation_samples(plan)
        deadline = None
        if options.minutes and context.is_main_process:
            seconds_per_image = measure_seconds_per_image(plan.model_config, image_paths[0])
            image_paths = limit_calibration_images(
                image_paths, plan.model_config, seconds_per_image, options.minutes
            )
            input_count = count_calibration_inputs(len(image_paths), plan.model_config)
            if context.device.type == "cpu":
                input_count += len(evaluation_samples)
            reserved_seconds = ENGINE_BUILD_SECONDS + input_count * seconds_per_image
            deadline = start_time + options.minutes * 60 - reserved_seconds
        model, state = fit_model(plan, context, state_path, deadline=deadline)
        if context.is_main_process:
            accuracy = Accuracy(*state.best_accuracy) if state.best_accuracy else None
            if accuracy is None and evaluation_samples:
                accuracy = evaluate_accuracy(model, evaluation_samples, str(context.device))
            model, message = try_calibrate_int8(model, image_paths)
            print(message, file=sys.stderr)
            checkpoint.save(model, output_path)
            plot_training_curves(state, curves_path)
            state_path.unlink()  # last, so that the run can be resumed if a write fails
            is_validated = bool(plan.validation.samples)
            print(format_summary(accuracy, output_path, is_validated=is_validated), file=sys.stderr)


def fit_model(
    plan: TrainingPlan,
    context: DistributedContext,
    state_path: Path,
    *,
    deadline: float | None = None,
    trainer_class: type[Trainer] = Trainer,
    save_interval: float = SAVE_INTERVAL_SECONDS,
) -> tuple[Checkpoint, TrainingState]:
    """Run `plan`, resuming from `state_path` if it exists and saving every `save_interval` seconds.

    With `plan.config.minutes`, a new run trains until the main process's `deadline`, a value of
    `time.monotonic`, or for all of those minutes if it is None. A resumed run keeps its time limit.

    Returns:
        The uncalibrated model with the best validation mAP (or the last weights), and the state.

    Raises:
        YolodError: `state_path` is from another run, an image is unreadable, or training diverges.
    """
    samples, start = plan.training.samples, plan.start
    signature = asdict(plan.config) | {
        "model_config": plan.model_config.model_dump_json(),
        "start": start if isinstance(start, str) else start.compute_sha256(),
        "data": [_hash_samples(samples), _hash_samples(plan.validation.samples)],
        "world_size": context.world_size,
    }

    def load_or_create_state() -> TrainingState:
        if not state_path.exists():
            paths = [sample.image_path for sample in samples]
            return TrainingState(signature, initialize_weights(plan.model_config, start, paths))
        state = TrainingState.load(state_path, signature)
        print(f"Resuming from step {state.step} of {state_path}", file=sys.stderr)
        return state

    torch.manual_seed(plan.config.seed)
    state = context.run_and_broadcast(load_or_create_state)
    features = precompute_teacher_features(plan.teacher, samples, context) if plan.teacher else ()
    dataset = BatchDataset(samples, plan.model_config, plan.config, context, features)
    trainer = trainer_class(plan.model_config, state.weights, plan.config, context)
    if (minutes := plan.config.minutes) and state.time_limit_seconds is None:
        state.time_limit_seconds = context.run_and_broadcast(
            lambda: _compute_time_limit(minutes, deadline)
        )
    run_training_loop(trainer, state, dataset, plan, context, state_path, save_interval)
    weights = state.best_weights or checkpoint.convert_to_storage_dtype(state.weights)
    return Checkpoint(plan.model_config, weights, activation_ranges={}), state


def _compute_time_limit(minutes: float, deadline: float | None) -> float:
    """Return the seconds to train for, and warn if the command will exceed `minutes`."""
    if deadline is None:
        return minutes * 60
    available_seconds, min_seconds = (
        deadline - time.monotonic(),
        MIN_TRAINING_FRACTION * minutes * 60,
    )
    if available_seconds < min_seconds:
        print(
            f"--minutes {minutes:g} is too short for start-up, training and calibration; "
            f"expect about {min_seconds - available_seconds:.0f} s more",
            file=sys.stderr,
        )
    return max(available_seconds, min_seconds)


def _select_training_evaluation_samples(plan: TrainingPlan) -> list[Sample]:
    """Return evenly spaced training samples with objects, to evaluate a run without validation."""
    samples = [sample for sample in plan.training.samples if sample.evaluated_mask.any()]
    return samples[:: max(1, math.ceil(len(samples) / MAX_TRAINING_EVALUATION_IMAGES))]


def _format_plan(plan: TrainingPlan, context: DistributedContext) -> str:
    start_name = plan.start if isinstance(plan.start, str) else plan.start.config.name
    config, (width, height) = plan.config, plan.model_config.shapes[0]
    limits = {"epochs": config.epochs, "minutes": config.minutes}
    budget = " or ".join(f"{value:g} {unit}" for unit, value in limits.items() if value)
    return (
        f"{plan.model_config.network} from {start_name} weights, "
        f"on {context.world_size} x {context.device.type}\n"
        f"{budget}, batch size {config.batch_size}, learning rate {config.learning_rate:g}, "
        f"input {width}x{height}\n"
        f"Training: {plan.training.describe()}\n"
        f"Validation: {plan.validation.describe() if plan.validation.samples else 'none'}"
    )


def _hash_samples(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr((sample.image_path.name, sample.labels)).encode())
        digest.update(sample.boxes.tobytes())
    return digest.hexdigest()
