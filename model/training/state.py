"""The state of a training run, and the `.resume` file that stores it."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from model.errors import YolodError
from model.files import write_atomically

Weights = dict[str, Tensor]

FORMAT_VERSION = 2  # version 1 has no format_version key


@dataclass
class TrainingState:
    signature: dict[str, Any]  # the options and data hashes that a resumed run must match
    weights: Weights
    trainer_state: dict[str, Any] | None = None
    step: int = 0
    elapsed_seconds: float = 0.0
    time_limit_seconds: float | None = None  # the part of --minutes that is left for training
    loss_history: list[list[float]] = field(default_factory=list)  # epoch, then each loss term
    map_history: list[list[float]] = field(default_factory=list)  # epoch, validation mAP
    best_weights: Weights | None = None
    best_accuracy: tuple[float, float] | None = None  # the mAP and recall of best_weights

    def record_validation(
        self, epoch: float, mean_ap: float, recall: float, weights: Weights
    ) -> None:
        """Record `mean_ap` at `epoch`. Keep `weights` and `recall` unless a past mAP is higher."""
        if all(mean_ap >= previous for _, previous in self.map_history):
            self.best_weights, self.best_accuracy = weights, (mean_ap, recall)
        self.map_history.append([epoch, mean_ap])

    def save(self, path: Path) -> None:
        """Write the state to `path` atomically. Raises OutputError if that fails."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save({"format_version": FORMAT_VERSION} | vars(self), file)
            except RuntimeError as error:
                # After a failed write, closing the archive raises an error that hides the cause.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    @classmethod
    def load(cls, path: Path, signature: dict[str, Any]) -> Self:
        """Read the state in `path`.

        Raises:
            YolodError: The file is corrupt, has another format, or does not match `signature`.
        """
        try:
            fields = torch.load(path, "cpu", weights_only=True)
        except (EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise YolodError(f"{path} is corrupt; delete it to restart the run") from error
        if (version := fields.pop("format_version", 1)) != FORMAT_VERSION:
            raise YolodError(
                f"{path} has resume format {version}, expected {FORMAT_VERSION}; finish the run "
                "with the yolod version that started it, or delete the file to restart"
            )
        if changed := [key for key in signature if fields["signature"].get(key) != signature[key]]:
            raise YolodError(
                f"{path} is from a run with different {', '.join(changed)}; "
                "repeat that run's options to resume it, or delete the file to restart"
            )
        return cls(**fields)
