"""Structured channel pruning of a ResNet's residual blocks.

The input channels of lowest saliency in a block's second convolution are removed one at a time,
and it is refitted to the remaining ones (Hassibi and Stork, "Optimal Brain Surgeon", 1993).
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.checkpoint import Checkpoint
from model.engines.eager import EagerEngine
from model.engines.quantization import run_calibration_images
from model.networks.resnet import BasicBlock
from model.training.state import Weights

KERNEL_AREA = 9  # of a 3x3 kernel
PATCHES_PER_IMAGE = 256  # approximate
DAMPING = 0.01  # regularizes the refit toward the initial weights when there are few images


class _PatchStatistics:
    """A forward hook that accumulates the mean and covariance of 3x3 output patches."""

    def __init__(self, channels: int) -> None:
        self._count, self._sum = 0, torch.zeros(channels * KERNEL_AREA)
        self._products = torch.zeros(channels * KERNEL_AREA, channels * KERNEL_AREA)

    def __call__(self, _: nn.Module, inputs: object, output: Tensor) -> None:
        patches = functional.unfold(output, 3, padding=1)[0]
        patches = patches[:, :: patches.shape[1] // PATCHES_PER_IMAGE | 1].contiguous()
        self._count += patches.shape[1]
        self._sum.add_(patches.sum(1))
        self._products.addmm_(patches, patches.T)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        mean = self._sum / self._count
        return mean, self._products / self._count - mean.outer(mean)


def get_residual_blocks(network: nn.Module) -> dict[str, BasicBlock]:
    """Return the prunable blocks of `network` by module name."""
    return {name: block for name, block in network.named_modules() if isinstance(block, BasicBlock)}


def prune_channels(
    model: Checkpoint, widths: Sequence[int], image_paths: Sequence[Path]
) -> Weights:
    """Return the weights of `model` with `widths` inner channels, one value per residual block.

    Activation statistics come from `image_paths`.
    """
    engine, weights = EagerEngine(model), dict(model.weights)
    blocks = get_residual_blocks(engine.module.network)
    statistics = {name: _PatchStatistics(block.width) for name, block in blocks.items()}
    for name, block in blocks.items():
        block.first.register_forward_hook(statistics[name])
    run_calibration_images(engine, [(path, model.config) for path in image_paths], "Pruning")
    for (name, block), width in zip(blocks.items(), widths, strict=True):
        original, norm = block.second.conv.weight.flatten(1), block.second.norm.state_dict()
        gain = norm["weight"] / norm["running_var"].clamp(min=1e-5).sqrt()
        mean, covariance = statistics.pop(name).compute_moments()
        keep, refitted = _select_and_refit_channels(original, gain[:, None], covariance, width)
        for key, value in block.first.state_dict().items():
            weights[f"{name}.first.{key}"] = value[keep] if value.ndim else value
        weights[f"{name}.second.conv.weight"] = refitted.unflatten(1, (-1, 3, 3))[:, keep]
        weights[f"{name}.second.norm.running_mean"] = (
            norm["running_mean"] + (refitted - original) @ mean
        )
    return weights


def _select_and_refit_channels(
    weight: Tensor, gain: Tensor, covariance: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Return a mask of `width` input channels to keep, and `weight` refitted to them.

    `weight` is (out_channels, in_channels * KERNEL_AREA), `gain` is the batch norm scale
    (out_channels, 1), and `covariance` is that of the input patches.
    """
    weight, covariance = weight.double(), covariance.double()
    covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1e-8)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance)).contiguous()
    keep = torch.ones(len(inverse) // KERNEL_AREA, dtype=torch.bool)
    while keep.sum() > width:
        remaining = keep.nonzero()[:, 0]
        block_inverses = inverse.view(len(keep), KERNEL_AREA, len(keep), KERNEL_AREA)[
            remaining, :, remaining
        ].inverse()
        kernels = (weight * gain).unflatten(1, (-1, KERNEL_AREA))[:, remaining]
        index = torch.einsum("oci,cij,ocj->c", kernels, block_inverses, kernels).argmin()
        channel = int(remaining[index])
        channel_slice = slice(channel * KERNEL_AREA, (channel + 1) * KERNEL_AREA)
        compensation = block_inverses[index] @ inverse[channel_slice]
        weight.addmm_(weight[:, channel_slice].clone(), compensation, alpha=-1)
        inverse.addmm_(inverse[:, channel_slice].clone(), compensation, alpha=-1)
        keep[channel] = False
    return keep, weight.float()
