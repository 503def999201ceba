"""The loss and validation curves of a training run."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from model.files import write_atomically
from model.training.losses import LOSS_NAMES
from model.training.state import TrainingState


def plot_training_curves(state: TrainingState, path: Path) -> None:
    """Save the losses in `state`, and its validation mAP if any, to the PNG file `path`."""
    column_count = 2 if state.map_history else 1
    figure = Figure((2 + 4 * column_count, 4), layout="constrained")
    axes = figure.subplots(1, column_count, squeeze=False)[0]
    losses = np.array(state.loss_history)
    axes[0].semilogy(losses[:, 0], losses[:, 1:], label=LOSS_NAMES[: losses.shape[1] - 1])
    axes[0].set(xlabel="epoch", ylabel="loss per image")
    axes[0].legend()
    if state.map_history:
        axes[1].plot(*zip(*state.map_history, strict=True), marker="o")
        axes[1].set(xlabel="epoch", ylabel="validation mAP")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
