"""The torch modules that compute Darknet's layers, with Darknet's (Redmon, 2013-2018) semantics."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from model import darknet_layers
from model.networks.blocks import Block, ConvBlock


class Dense(ConvBlock):
    """A fully connected layer, as a 1x1 convolution so that folding and quantization apply."""

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """(N, C, H, W) -> (N, out_channels, 1, 1)."""
        return super().forward(x.flatten(1)[..., None, None])


class LocallyConnected(Block):
    """A convolution with separate weights at each position of `output_size` (height, width)."""

    def __init__(
        self, layer: darknet_layers.Local, in_channels: int, output_size: tuple[int, int]
    ) -> None:
        super().__init__(layer.activation)
        self.layer = layer
        fan_in = in_channels * layer.size**2
        weight = torch.randn(math.prod(output_size), layer.filters, fan_in) * (2 / fan_in) ** 0.5
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(layer.filters, *output_size))

    def forward(self, x: Tensor) -> Tensor:
        """(N, in_channels, H, W) -> (N, filters, *output_size)."""
        patches = functional.unfold(x, self.layer.size, 1, int(self.layer.pad), self.layer.stride)
        out = (self.weight @ patches.permute(2, 1, 0)).permute(2, 1, 0)  # (N, filters, positions)
        return self.activate(out.unflatten(2, self.bias.shape[1:]) + self.bias)


class PaddedMaxPool(nn.Module):
    """Max pooling with `padding` pixels per axis in total. An odd pixel goes right and below."""

    def __init__(self, kernel_size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        self.padding = (padding // 2, padding - padding // 2) * 2

    def forward(self, x: Tensor) -> Tensor:
        if any(self.padding):  # replicating the edge does not change any window's maximum
            x = functional.pad(x, self.padding, "replicate")
        return functional.max_pool2d(x, self.kernel_size, self.stride)


class ChannelSlice(nn.Module):
    """Selects part `group_index` of `group_count` equal parts of its input's channels."""

    def __init__(self, group_count: int, group_index: int) -> None:
        super().__init__()
        self.group_count, self.group_index = group_count, group_index

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) -> (N, C / group_count, H, W)."""
        channel_count = x.shape[1] // self.group_count
        return x[:, self.group_index * channel_count : (self.group_index + 1) * channel_count]


class Concatenate(Block):
    """Concatenates the channels of its inputs, after applying `selector` to each."""

    def __init__(self, selector: nn.Module) -> None:
        super().__init__("linear")
        self.selector = selector

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activate(torch.cat([self.selector(x) for x in inputs], 1))


class Add(Block):
    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        return self.activate(x + shortcut)


class Reorg(nn.Module):
    """Darknet's reorg. Its permutation differs from space-to-depth, and weights depend on it."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        """(N, C, H, W) -> (N, C * stride**2, H / stride, W / stride)."""
        (_, channels, height, width), stride = x.shape, self.stride
        x = x.reshape(-1, channels // stride**2, height, stride, width, stride)
        x = x.permute(0, 3, 5, 1, 2, 4)
        return x.reshape(-1, channels * stride**2, height // stride, width // stride)
