"""The model configuration and the initial weights of a training run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

import torch

from model import darknet_layers, hub, networks
from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.networks.box_decoders import NO_CLASS
from model.networks.darknet_configs import DARKNET_NETWORKS, build_darknet_config
from model.networks.yolov1 import VARIANTS
from model.training.pruning import prune_channels
from model.training.state import Weights
from model.types import Size


class PretrainedBackbone(NamedTuple):
    network: str
    hub_name: str


RANDOM_START = "random"
PRETRAINED_BACKBONES = {  # by the value of --start
    "imagenet": PretrainedBackbone("yolov1-resnet18", "resnet18-imagenet"),
    "coco": PretrainedBackbone("yolov1-resnet50", "resnet50-coco"),
}
RESNET_STRIDE: Final = 16
MIN_INPUT_SIDE = 64


def round_to_stride(length: float, stride: int) -> int:
    """Round `length` to a multiple of `stride`, and to at least `MIN_INPUT_SIDE`."""
    return max(MIN_INPUT_SIDE, round(length / stride) * stride)


def compute_input_shapes(size: int, stride: int) -> tuple[Size, ...]:
    """Return (width, height) multiples of `stride` for the common aspect ratios.

    Each has about the area of a 4:3 input of width `size`.
    """
    shapes = []
    for aspect_ratio in (4 / 3, 3 / 2, 16 / 9, 1):
        height = round_to_stride(size * math.sqrt(0.75 / aspect_ratio), stride)
        width = round_to_stride(height * aspect_ratio, stride)
        shapes += [(width, height), (height, width)]
    return tuple(dict.fromkeys(shapes))


def create_config(name: str, network: str, classes: Sequence[str], size: int | None) -> ModelConfig:
    """Configure a new model `name` of `network` for `classes`, at input width `size` if given."""
    if network in VARIANTS:
        shapes = compute_input_shapes(size or VARIANTS[network].size, RESNET_STRIDE)
        return ModelConfig(
            name=name, network=network, classes=tuple(classes), shapes=shapes, cell=RESNET_STRIDE
        )
    build_layers, default_size = DARKNET_NETWORKS[network]
    layers = darknet_layers.resize_output_layers(tuple(build_layers()), len(classes))
    side = size or default_size
    return build_darknet_config(name, network, classes, layers, (side, side))


def adapt_config(
    name: str, parent: ModelConfig, classes: Sequence[str], size: int | None
) -> ModelConfig:
    """Copy `parent` with a new `name`, new `classes`, and the input width `size` if given."""
    layers = darknet_layers.resize_output_layers(parent.layers, len(classes))
    shapes = parent.shapes
    if size:
        shapes = ((size, size),) if layers else compute_input_shapes(size, parent.cell)
    return parent.model_copy(
        update={"name": name, "classes": tuple(classes), "layers": layers, "shapes": shapes}
    )


def initialize_weights(
    config: ModelConfig, start: Checkpoint | str, image_paths: Sequence[Path]
) -> Weights:
    """Return the initial weights for `config`.

    Args:
        config: The model to train.
        start: A model to fine-tune, a key of `PRETRAINED_BACKBONES`, or `RANDOM_START`.
        image_paths: Calibration images for pruning, used if `start` is wider than `config`.

    Raises:
        YolodError: The pretrained backbone cannot be downloaded.
    """
    start_widths = start.config.inner if isinstance(start, Checkpoint) else ()
    unpruned_config = config.model_copy(update={"inner": start_widths})
    if isinstance(start, Checkpoint):
        weights = _transfer_weights(unpruned_config, start)
    else:
        weights = networks.build_network(unpruned_config).state_dict()
        if start != RANDOM_START:
            weights |= hub.load_backbone_weights(PRETRAINED_BACKBONES[start].hub_name)
    if unpruned_config == config:
        return weights
    return prune_channels(Checkpoint(unpruned_config, weights, {}), config.inner, image_paths)


def _transfer_weights(config: ModelConfig, parent: Checkpoint) -> Weights:
    """Copy `parent`'s weights. Output layers keep the box rows and those of same-named classes."""
    network, parent_network = networks.build_network(config), parent.build_network()
    initial, weights = network.state_dict(), parent_network.state_dict()
    class_id_pairs = [(NO_CLASS, NO_CLASS)] + [
        (config.classes.index(name), parent_id)
        for parent_id, name in enumerate(parent.config.classes)
        if name in config.classes
    ]
    for layer_name, decoder in network.box_decoders.items():
        row_classes = torch.tensor(decoder.row_classes)
        parent_row_classes = torch.tensor(parent_network.box_decoders[layer_name].row_classes)
        for key, tensor in initial.items():
            if key.startswith(f"{layer_name}.") and tensor.ndim:
                for class_id, parent_id in class_id_pairs:
                    tensor[row_classes == class_id] = weights[key][parent_row_classes == parent_id]
                weights[key] = tensor
    return weights
