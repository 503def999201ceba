"""Training policy: validates the options of a run and resolves their defaults."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from model import checkpoint, networks
from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.datasets import Dataset
from model.errors import YolodError
from model.networks import DEFAULT_NETWORK
from model.networks.base import Network
from model.networks.yolov1 import VARIANTS
from model.training.config import TrainingConfig, TrainingOptions
from model.training.defaults import (
    SMALL_OBJECT_INPUT_WIDTH,
    choose_batch_size,
    choose_epochs,
    has_small_objects,
)
from model.training.initialization import (
    PRETRAINED_BACKBONES,
    RANDOM_START,
    RESNET_STRIDE,
    adapt_config,
    create_config,
)
from model.training.pruning import get_residual_blocks
from model.training.splits import load_splits

DEFAULT_LEARNING_RATE = 1e-3
FINE_TUNING_LEARNING_RATE = 2e-4  # for known classes; higher rates cause catastrophic forgetting
FULLY_CONNECTED_LEARNING_RATE = 5e-5  # wide fully connected layers diverge at higher rates


@dataclass(frozen=True)
class TrainingPlan:
    """The validated inputs of a run."""

    model_config: ModelConfig
    config: TrainingConfig
    start: Checkpoint | str  # a model, a key of PRETRAINED_BACKBONES, or RANDOM_START
    teacher: Checkpoint | None
    training: Dataset
    validation: Dataset


def build_plan(options: TrainingOptions, world_size: int = 1) -> TrainingPlan:
    """Load the models and the data that `options` names, and resolve every default.

    `world_size` is the number of training processes.

    Raises:
        YolodError: A file is invalid, or an option conflicts with another or with the network.
    """
    network_name, start = _resolve_start(options)
    teacher = checkpoint.load(options.teacher) if options.teacher else None
    training, validation = load_splits(options)
    if isinstance(start, Checkpoint):
        size = options.size or _choose_input_width(start.config, training)
        model_config = adapt_config(options.out.stem, start.config, training.classes, size)
    else:
        model_config = create_config(options.out.stem, network_name, training.classes, options.size)
    with torch.device("meta"):  # allocates no weights
        meta_network = networks.build_network(model_config)
    if teacher:
        _validate_distillation(teacher.config, model_config)
    if options.widths:
        _validate_widths(options.widths, meta_network)
        model_config = model_config.model_copy(update={"inner": tuple(options.widths)})
    config = _build_config(
        options, start, teacher, model_config, meta_network, len(training.samples), world_size
    )
    backbone = _get_external_backbone(start, config.frozen_stage_count, meta_network)
    model_config = model_config.model_copy(update={"backbone": backbone})
    return TrainingPlan(model_config, config, start, teacher, training, validation)


def _resolve_start(options: TrainingOptions) -> tuple[str, Checkpoint | str]:
    """Return the name of the network to train and the source of its initial weights."""
    network = options.network or DEFAULT_NETWORK
    default_start = network.removeprefix("yolov1-") if network in VARIANTS else RANDOM_START
    name = options.start or default_start
    if name == RANDOM_START:
        return network, name
    start = name if name in PRETRAINED_BACKBONES else checkpoint.load(name)
    if isinstance(start, Checkpoint) and start.config.graph:
        raise YolodError(
            f"--start {name} was imported from ONNX and cannot be trained; "
            "train it in its own framework, and import it again"
        )
    network = (PRETRAINED_BACKBONES[start] if isinstance(start, str) else start.config).network
    if options.network not in (None, network):
        raise YolodError(f"--start {name} is a {network}, but --network is {options.network}")
    return network, start


def _choose_input_width(parent: ModelConfig, training: Dataset) -> int | None:
    """Return a larger width for a default-size ResNet-18 with new classes and small objects."""
    has_default_size = (
        parent.network == DEFAULT_NETWORK and parent.shapes[0][0] == VARIANTS[DEFAULT_NETWORK].size
    )
    if (
        has_default_size
        and _has_new_classes(training.classes, parent)
        and has_small_objects(training.samples, parent.shapes[0])
    ):
        return SMALL_OBJECT_INPUT_WIDTH
    return None


def _has_new_classes(classes: Sequence[str], parent: ModelConfig) -> bool:
    return not set(classes) <= set(parent.classes)


def _validate_distillation(teacher: ModelConfig, student: ModelConfig) -> None:
    for role, config in ("teacher", teacher), ("student", student):
        if config.network not in VARIANTS or config.cell != RESNET_STRIDE:
            raise YolodError(
                f"--teacher requires ResNets with stride {RESNET_STRIDE}, "
                f"but the {role} is a {config.network} with stride {config.cell}"
            )


def _validate_widths(widths: Sequence[int], meta_network: Network) -> None:
    max_widths = [block.width for block in get_residual_blocks(meta_network).values()]
    if not max_widths:
        raise YolodError(f"--widths requires the network {DEFAULT_NETWORK}")
    if len(widths) != len(max_widths) or any(map(operator.gt, widths, max_widths, strict=True)):
        raise YolodError(
            f"--widths is {','.join(map(str, widths))}; expected {len(max_widths)} values "
            f"that do not exceed the initial widths {','.join(map(str, max_widths))}"
        )


def _get_external_backbone(
    start: Checkpoint | str, frozen_stage_count: int, meta_network: Network
) -> str | None:
    """Return the hub name of the backbone if the model file can omit it.

    That requires a fully frozen hub backbone, in a network that freezes it by default.
    """
    if frozen_stage_count < len(meta_network.stages) or start == RANDOM_START:
        return None
    if isinstance(start, Checkpoint):
        return start.config.backbone
    backbone = PRETRAINED_BACKBONES[start]
    return backbone.hub_name if VARIANTS[backbone.network].freeze == frozen_stage_count else None


def _build_config(
    options: TrainingOptions,
    start: Checkpoint | str,
    teacher: Checkpoint | None,
    model_config: ModelConfig,
    meta_network: Network,
    image_count: int,
    world_size: int,
) -> TrainingConfig:
    network, stage_count = model_config.network, len(meta_network.stages)
    is_resized = isinstance(start, Checkpoint) and start.config.shapes != model_config.shapes
    if meta_network.fixed_size and (options.multi_scale or is_resized):
        flag = "--multi-scale" if options.multi_scale else "--size"
        raise YolodError(f"{flag} cannot change the input size of fully connected {network}")
    if options.loss == "classic" and network not in VARIANTS:
        raise YolodError(f"--loss classic requires {' or '.join(VARIANTS)}, not {network}")
    if options.mosaic and options.no_augment:
        raise YolodError("--mosaic and --no-augment are mutually exclusive")

    frozen_stage_count = options.freeze
    if frozen_stage_count is None:
        variant = VARIANTS.get(network, VARIANTS[DEFAULT_NETWORK])
        frozen_stage_count = 0 if start == RANDOM_START else variant.freeze
    if frozen_stage_count > stage_count:
        raise YolodError(
            f"--freeze is {frozen_stage_count}, but the backbone has {stage_count} stages"
        )

    has_new_classes = isinstance(start, str) or _has_new_classes(model_config.classes, start.config)
    batch_size, epochs = options.batch or choose_batch_size(image_count, world_size), options.epochs
    if epochs is None and options.minutes is None:
        epochs = choose_epochs(
            image_count, batch_size * world_size, has_new_classes=has_new_classes
        )

    if options.rate:
        learning_rate = options.rate
    elif meta_network.fixed_size:
        learning_rate = FULLY_CONNECTED_LEARNING_RATE
    elif has_new_classes:
        learning_rate = DEFAULT_LEARNING_RATE
    else:
        learning_rate = FINE_TUNING_LEARNING_RATE
    pretrained_rate = learning_rate / (2 if teacher else 5)
    return TrainingConfig(
        epochs=epochs,
        minutes=options.minutes,
        batch_size=batch_size,
        seed=options.seed,
        learning_rate=learning_rate,
        backbone_learning_rate=learning_rate if start == RANDOM_START else pretrained_rate,
        frozen_stage_count=frozen_stage_count,
        classic_loss=options.loss == "classic",
        augment=not options.no_augment,
        mosaic=options.mosaic,
        multi_scale=options.multi_scale,
        fixed_size=meta_network.fixed_size,
        teacher_sha256=teacher.compute_sha256() if teacher else None,
    )
