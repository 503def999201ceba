"""The requested options of a training run, its resolved hyperparameters and its schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

WARMUP_STEPS, WARMUP_END = 60, 0.1  # warm-up ends at this step or this progress, the earlier one
DECAY_START = 0.3  # the progress at which the learning rate starts its linear decay to zero


@dataclass(frozen=True)
class TrainingOptions:
    """The flags of `yolod train` (see docs/training.md). `policy` resolves those that are None."""

    data: Sequence[Path]
    names: Path | None
    images: Path | None
    class_map: Mapping[str, str] | None
    classes: Sequence[str]
    skip_invalid: bool
    val: Path | None
    holdout: float
    out: Path
    overwrite: bool
    network: str | None
    start: str | None
    size: int | None
    widths: Sequence[int]
    freeze: int | None
    teacher: str | None
    epochs: float | None
    minutes: float | None
    mosaic: bool
    multi_scale: bool
    loss: str
    no_augment: bool
    rate: float | None
    batch: int | None
    seed: int
    device: str


@dataclass(frozen=True)
class TrainingConfig:
    """Resolved hyperparameters. A run ends at `epochs`, or in time to meet `minutes`."""

    epochs: float | None
    minutes: float | None
    batch_size: int  # per process
    seed: int
    learning_rate: float  # the peak value, outside the backbone
    backbone_learning_rate: float
    frozen_stage_count: int
    classic_loss: bool
    augment: bool
    mosaic: bool
    multi_scale: bool
    fixed_size: bool  # the network accepts only one input size
    teacher_sha256: str | None


def compute_lr_factor(step: int, progress: float) -> float:
    """Return the multiplier of the peak learning rate at `step` and `progress`."""
    warmup_factor = max((step + 1) / WARMUP_STEPS, progress / WARMUP_END)
    return min(warmup_factor, 1, (1 - progress) / (1 - DECAY_START))
