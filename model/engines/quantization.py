"""Int8 quantization: calibration of activation ranges, and insertion of fake quantizers."""

import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.engines.eager import EagerEngine, InferenceModule
from model.errors import add_path_to_errors
from model.networks.blocks import Block, ConvBlock
from model.networks.graph_modules import GraphConv
from model.processing.preprocessing import preprocess_image

INPUT_RANGE_KEY = "input"
MAX_CALIBRATION_IMAGES = 256
CLIP_QUANTILE = 0.05  # the fraction of images whose extreme in a block may exceed the block's range
MAX_UNSIGNED_ZERO_POINT = 32  # up to this offset, typical inputs are too small to overflow 16 bits


def run_calibration_images(
    engine: EagerEngine, inputs: Sequence[tuple[Path, ModelConfig]], description: str
) -> None:
    """Run a seeded sample of `inputs` through `engine`, for the hooks that the caller registered.

    Each input is an image path and the config to preprocess it with. `description` labels the
    progress bar on stderr.

    Raises:
        YolodError: An image cannot be read.
    """
    sample_count = min(len(inputs), MAX_CALIBRATION_IMAGES)
    sampled_inputs = random.Random(0).sample(inputs, sample_count)
    interval = 0.5 if sys.stderr.isatty() else 10
    for image_path, config in tqdm(sampled_inputs, description, unit="image", mininterval=interval):
        with add_path_to_errors(image_path):
            engine.run([preprocess_image(image_path.read_bytes(), config).pixels])


def count_calibration_inputs(image_count: int, config: ModelConfig) -> int:
    """Return the number of forward passes that `calibrate_model` runs for `image_count` images."""
    shape_input_count = image_count * len(config.shapes) if len(config.shapes) > 1 else 0
    return min(image_count, MAX_CALIBRATION_IMAGES) + min(shape_input_count, MAX_CALIBRATION_IMAGES)


def calibrate_model(checkpoint: Checkpoint, image_paths: Sequence[Path]) -> Checkpoint:
    """Return `checkpoint` with the ranges of its input and its blocks' outputs on `image_paths`.

    Each range excludes the outlier images, which would otherwise cost the rest resolution.

    Raises:
        YolodError: An image cannot be read.
    """
    engine, extremes, config = EagerEngine(checkpoint), defaultdict(list), checkpoint.config

    def record_extremes(name: str, _: nn.Module, inputs: object, output: Tensor) -> None:
        extremes[name].append(torch.stack(output.aminmax()))

    def record_input_extremes(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        extremes[name].append(torch.stack(inputs[0].aminmax()))

    for name, block in _get_quantized_blocks(engine.module.network):
        block.register_forward_hook(partial(record_extremes, name))
    for name, layer in _get_quantized_convs(engine.module.network):
        layer.register_forward_pre_hook(partial(record_input_extremes, name))
    run_calibration_images(
        engine, [(image_path, config) for image_path in image_paths], "Calibrating for int8"
    )
    # Heavy padding multiplies the activations of deep layers, and typical images have little of it.
    if len(config.shapes) > 1:
        shape_configs = [checkpoint.with_shapes([shape]).config for shape in config.shapes]
        run_calibration_images(
            engine,
            list(itertools.product(image_paths, shape_configs)),
            "Calibrating other input shapes",
        )
    quantiles = torch.tensor([CLIP_QUANTILE, 1 - CLIP_QUANTILE])
    ranges = {
        name: torch.stack(values).quantile(quantiles, 0).diag() for name, values in extremes.items()
    }
    mean, std = torch.tensor(config.mean), torch.tensor(config.std)
    ranges[INPUT_RANGE_KEY] = torch.stack([(-mean / std).min(), ((255 - mean) / std).max()])
    return replace(checkpoint, activation_ranges=ranges)


class FakeQuantize(nn.Module):
    """Rounds to 256 levels of `activation_range` (minimum, maximum); signed if the minimum is."""

    def __init__(self, activation_range: Tensor) -> None:
        super().__init__()
        self.quant_min, self.quant_max = (0, 255) if activation_range[0] >= 0 else (-128, 127)
        self.scale = max(float(activation_range.abs().max()), 1e-6) / self.quant_max

    def forward(self, x: Tensor) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(
            x, self.scale, 0, self.quant_min, self.quant_max
        )


class AffineFakeQuantize(nn.Module):
    """Rounds to 256 levels of `activation_range` (minimum, maximum), which is extended to zero."""

    def __init__(self, activation_range: Tensor) -> None:
        super().__init__()
        minimum, maximum = min(float(activation_range[0]), 0), max(float(activation_range[1]), 1e-6)
        self.scale = (maximum - minimum) / 255
        self.zero_point = round(-minimum / self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, 0, 255)


class Int8Conv(nn.Module):
    """`conv` with integer weights within +-`quant_max`, and one scale per output channel."""

    quantized_weight: Tensor
    scale: Tensor

    def __init__(self, conv: nn.Conv2d, quant_max: int) -> None:
        super().__init__()
        scale = conv.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-8) / quant_max
        # Error diffusion: each weight's rounding error is carried to the next. Inputs are mostly
        # positive, so errors that did not cancel would accumulate into a bias.
        totals = (conv.weight / scale).flatten(1).cumsum(1, dtype=torch.float64).round()
        quantized = functional.pad(totals, (1, 0)).diff().clamp(-quant_max, quant_max)
        self.register_buffer("quantized_weight", quantized.view(conv.weight.shape).to(torch.int8))
        self.register_buffer("scale", scale)
        self.bias = conv.bias
        self.geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.quantized_weight.float() * self.scale
        return functional.conv2d(x, weight, self.bias, *self.geometry)


def insert_fake_quantizers(
    module: InferenceModule, activation_ranges: dict[str, Tensor], example_input: Tensor
) -> None:
    """Rewrite `module` in place into the pattern that OpenVINO compiles to int8.

    Args:
        module: A module whose batch norm is already folded.
        activation_ranges: The calibration that `calibrate_model` produced.
        example_input: uint8 pixels (1, height, width, 3), to find the blocks with signed inputs.
    """
    signed_input_blocks = _find_signed_input_blocks(module, example_input)
    is_first_conv = True
    for name, block in _get_quantized_blocks(module.network):
        block.activation = nn.Sequential(block.activation, FakeQuantize(activation_ranges[name]))
        if isinstance(block, ConvBlock):
            # CPUs without VNNI add pairs of products in 16 bits. Pixels overflow that, and so do
            # signed inputs, which are offset by 128. The weights for both get seven bits.
            may_overflow = is_first_conv or block in signed_input_blocks
            conv: nn.Module = Int8Conv(block.conv, quant_max=63 if may_overflow else 127)
            if is_first_conv:
                conv = nn.Sequential(FakeQuantize(activation_ranges[INPUT_RANGE_KEY]), conv)
            block.conv = conv  # type: ignore[assignment]
            is_first_conv = False
    for name, layer in _get_quantized_convs(module.network):
        quantizer = AffineFakeQuantize(
            activation_ranges[INPUT_RANGE_KEY if is_first_conv else name]
        )
        may_overflow = is_first_conv or quantizer.zero_point > MAX_UNSIGNED_ZERO_POINT
        conv = Int8Conv(layer.conv, quant_max=63 if may_overflow else 127)
        layer.conv = nn.Sequential(quantizer, conv)  # type: ignore[assignment]
        is_first_conv = False


def _get_quantized_convs(network: nn.Module) -> list[tuple[str, GraphConv]]:
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, GraphConv) and not layer.skip_quantization
    ]


def _get_quantized_blocks(network: nn.Module) -> list[tuple[str, Block]]:
    return [
        (name, block)
        for name, block in network.named_modules()
        if isinstance(block, Block) and not block.skip_quantization
    ]


def _find_signed_input_blocks(module: InferenceModule, example_input: Tensor) -> set[nn.Module]:
    """Find the blocks whose input has negative values, as after a leaky or linear activation."""
    signed_input_blocks = set()

    def record_if_signed(block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].min() < 0:
            signed_input_blocks.add(block)

    with ExitStack() as hooks:
        for _, block in _get_quantized_blocks(module.network):
            hooks.enter_context(block.register_forward_pre_hook(record_if_signed))
        module(example_input)
    return signed_input_blocks
