"""ResNets (He et al., "Deep Residual Learning for Image Recognition", 2016) as backbones."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from model.networks.blocks import ConvBlock

# (in_channels, out_channels, stride, inner_channels) -> block
BlockType = Callable[[int, int, int, int | None], nn.Module]


def _build_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    if in_channels == out_channels:
        return nn.Identity()
    return ConvBlock(in_channels, out_channels, 1, stride, activation="linear")


class BasicBlock(nn.Module):
    """Two 3x3 convolutions with `width` channels between them, and a shortcut."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, inner_channels: int | None
    ) -> None:
        super().__init__()
        self.width = inner_channels or out_channels
        self.first = ConvBlock(in_channels, self.width, 3, stride)
        self.second = ConvBlock(self.width, out_channels, 3)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.second(self.first(x), self.shortcut(x))
        return out


class Bottleneck(nn.Module):
    """A 1x1, a 3x3 and a 1x1 convolution, and a shortcut."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, inner_channels: int | None
    ) -> None:
        super().__init__()
        inner_channels = inner_channels or out_channels // 4
        self.first = ConvBlock(in_channels, inner_channels, 1)
        self.second = ConvBlock(inner_channels, inner_channels, 3, stride)
        self.third = ConvBlock(inner_channels, out_channels, 1)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.third(self.second(self.first(x)), self.shortcut(x))
        return out


def build_resnet(
    block: BlockType, depths: Sequence[int], channels: int, inner_channels: Sequence[int] = ()
) -> nn.Sequential:
    """Build the stem and four stages: (N, 3, H, W) -> (N, channels, ceil(H/32), ceil(W/32)).

    Args:
        block: The residual block's constructor.
        depths: The number of blocks in each stage.
        channels: The last stage's output channels. Each earlier stage has half as many.
        inner_channels: The channels inside each block of a pruned network. Empty: the paper's.
    """
    stages, in_channels = [nn.Sequential(ConvBlock(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1))], 64
    widths = iter(inner_channels)
    for stage_index, depth in enumerate(depths):
        stages.append(nn.Sequential())
        for stride in [2 if stage_index else 1] + [1] * (depth - 1):
            out_channels = channels >> (3 - stage_index)
            stages[-1].append(block(in_channels, out_channels, stride, next(widths, None)))
            in_channels = out_channels
    return nn.Sequential(*stages)
