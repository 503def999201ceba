"""Fusion of a convolution, its bias, a shortcut and ReLU into one cuDNN kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.networks.blocks import ConvBlock

STEM_CHANNEL_COUNT = 4  # RGB is padded with zeros to this, for tensor cores; 3 disables padding


class FusedKernels(NamedTuple):
    """Functions with the signatures of `torch.cudnn_convolution_relu` and `_add_relu`."""

    convolution_relu: Callable[..., Tensor]
    convolution_add_relu: Callable[..., Tensor]


CUDNN_KERNELS = FusedKernels(torch.cudnn_convolution_relu, torch.cudnn_convolution_add_relu)


class FusedConvBlock(nn.Module):
    """Computes a `ConvBlock` of `conv` and ReLU, whose batch norm is folded, with `kernels`."""

    def __init__(self, conv: nn.Conv2d, kernels: FusedKernels) -> None:
        super().__init__()
        self.kernels, self.bias = kernels, conv.bias
        self.options = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.extra_channel_count = STEM_CHANNEL_COUNT - 3 if conv.in_channels == 3 else 0
        self.weight = nn.Parameter(self._pad_channels(conv.weight.data), requires_grad=False)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """See `ConvBlock.forward`."""
        x = self._pad_channels(x)
        if shortcut is None:
            return self.kernels.convolution_relu(x, self.weight, self.bias, *self.options)
        return self.kernels.convolution_add_relu(
            x, self.weight, shortcut, 1.0, self.bias, *self.options
        )

    def _pad_channels(self, x: Tensor) -> Tensor:
        if self.extra_channel_count:
            x = functional.pad(x, (0, 0, 0, 0, 0, self.extra_channel_count))
        return x.contiguous(memory_format=torch.channels_last)


def fuse_convolutions(module: nn.Module, kernels: FusedKernels) -> None:
    """Replace each ungrouped `ConvBlock` with ReLU in `module`. Fold its batch norms first."""
    for name, block in list(module.named_modules()):
        if (
            type(block) is ConvBlock  # a subclass has its own `forward`
            and isinstance(block.activation, nn.ReLU)
            and block.conv.groups == 1
        ):
            module.set_submodule(name, FusedConvBlock(block.conv, kernels))
