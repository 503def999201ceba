"""The training loop, with periodic validation and periodic saving of its state."""

import sys
import time
from itertools import count
from pathlib import Path

from model.checkpoint import Checkpoint, convert_to_storage_dtype
from model.training.config import compute_lr_factor
from model.training.dataloader import BatchDataset, BatchKey
from model.training.distributed import DistributedContext
from model.training.losses import LOSS_NAMES
from model.training.policy import TrainingPlan
from model.training.state import TrainingState
from model.training.trainer import Trainer
from model.training.validation import evaluate_accuracy

SAVE_INTERVAL_SECONDS = 60.0
VALIDATION_COUNT = 8
MAX_LOSS_RECORDS = 500
PROGRESS_BAR_FORMAT = "{percentage:5.1f}% |{bar}| {remaining} left{postfix}"


def run_training_loop(
    trainer: Trainer,
    state: TrainingState,
    dataset: BatchDataset,
    plan: TrainingPlan,
    context: DistributedContext,
    state_path: Path,
    save_interval: float,
) -> None:
    """Train on `dataset` from `state` until its time limit or the epochs in `plan`; update `state`.

    The main process saves `state` to `state_path` every `save_interval` seconds and at the end.

    Raises:
        YolodError: An image cannot be read, or the loss is not finite.
    """

    def compute_progress(step: int) -> float:
        epochs, time_limit = plan.config.epochs, state.time_limit_seconds
        epoch_fraction = step / dataset.steps_per_epoch / epochs if epochs else 0.0
        time_fraction = state.elapsed_seconds / time_limit if time_limit else 0.0
        return min(1.0, max(epoch_fraction, time_fraction))

    if state.trainer_state:
        trainer.load_state_dict(state.trainer_state)
    state.weights = trainer.get_weights()  # references, which each step updates in place
    progress, smoothed_losses = compute_progress(state.step), None
    last_save_seconds, start_time = state.elapsed_seconds, time.monotonic() - state.elapsed_seconds
    batches = dataset.iter_batches(
        BatchKey(step, compute_progress(step)) for step in count(state.step)
    )
    with context.create_progress_bar(
        total=1.0, initial=progress, bar_format=PROGRESS_BAR_FORMAT
    ) as bar:
        while progress < 1:
            losses = trainer.train_step(next(batches), compute_lr_factor(state.step, progress))
            state.step += 1
            state.elapsed_seconds = context.run_and_broadcast(lambda: time.monotonic() - start_time)
            epoch = state.step / dataset.steps_per_epoch
            previous_progress, progress = progress, compute_progress(state.step)
            if not context.is_main_process:
                continue
            if smoothed_losses is None:
                smoothed_losses = losses
            smoothed_losses = smoothed_losses.lerp(losses, max(0.02, 3 / (state.step + 2)))
            if _crosses_interval(previous_progress, progress, MAX_LOSS_RECORDS):
                state.loss_history.append([epoch, *smoothed_losses.tolist()])
            summary = " ".join(map("{} {:.2f}".format, LOSS_NAMES, smoothed_losses, strict=False))
            bar.set_postfix_str(f"epoch {epoch:.1f}, loss: {summary}", refresh=False)
            bar.update(progress - bar.n)
            if plan.validation.samples and _crosses_interval(
                previous_progress, progress, VALIDATION_COUNT
            ):
                model = Checkpoint(plan.model_config, convert_to_storage_dtype(state.weights), {})
                mean_ap, recall = evaluate_accuracy(
                    model, plan.validation.samples, str(context.device)
                )
                state.record_validation(epoch, mean_ap, recall, model.weights)
                bar.write(f"Epoch {epoch:.1f}: validation mAP {mean_ap:.1f}", sys.stderr)
            if state.elapsed_seconds - last_save_seconds >= save_interval or progress == 1:
                # A finished run needs no optimizer state, which is two thirds of the file.
                state.trainer_state = trainer.state_dict() if progress < 1 else None
                state.save(state_path)
                last_save_seconds = state.elapsed_seconds


def _crosses_interval(previous_progress: float, progress: float, interval_count: int) -> bool:
    """Return whether a step completed one of `interval_count` equal intervals of the run."""
    return int(progress * interval_count) > int(previous_progress * interval_count)
