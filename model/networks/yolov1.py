"""YOLOv1 (Redmon et al., "You Only Look Once", 2016) in its fully convolutional form.

A ResNet replaces the paper's 24 convolutions. Spatial pyramid pooling (He et al., 2014) and a
convolutional head replace its dense layers. Each cell of one grid predicts one anchor-free box.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.networks.base import Network
from model.networks.blocks import ConvBlock
from model.networks.box_decoders import AnchorFreeDecoder
from model.networks.resnet import BasicBlock, BlockType, Bottleneck, build_resnet


@dataclass(frozen=True)
class Variant:
    block: BlockType
    depths: tuple[int, ...]
    backbone_channels: int  # of the last stage
    neck_channels: int
    head_channels: int
    size: int  # the default input width
    freeze: int  # the default number of frozen backbone stages


VARIANTS = {
    "yolov1-resnet18": Variant(
        BasicBlock, (2, 2, 2, 2), 512, neck_channels=256, head_channels=192, size=320, freeze=3
    ),
    "yolov1-resnet50": Variant(
        Bottleneck, (3, 4, 6, 3), 2048, neck_channels=512, head_channels=448, size=448, freeze=5
    ),
}


class SPPF(nn.Module):
    """Fast spatial pyramid pooling, (N, channels, H, W) -> the same shape.

    A 1x1 convolution merges the input with its 5x5, 9x9 and 13x13 max pools.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.merge = ConvBlock(4 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [x]
        for _ in range(3):  # two 5x5 pools equal one 9x9 pool, and three equal one 13x13 pool
            levels.append(self.pool(levels[-1]))
        out: Tensor = self.merge(torch.cat(levels, 1))
        return out


class YoloV1(Network):
    """A backbone, a neck and a head, with an output `stride` of 16 or 32 pixels.

    At stride 16, the neck's output is upsampled and added to the penultimate backbone stage, which
    detects smaller objects and so allows a smaller input. `inner_channels` is as in `build_resnet`.
    """

    neck: nn.Module
    lateral: ConvBlock | None

    def __init__(
        self, variant: Variant, class_count: int, stride: int, inner_channels: Sequence[int] = ()
    ) -> None:
        super().__init__()
        channels, neck_channels = variant.backbone_channels, variant.neck_channels
        head_channels = channels if stride == 32 else variant.head_channels
        self.backbone = build_resnet(variant.block, variant.depths, channels, inner_channels)
        if stride == 32:
            self.neck, self.lateral = SPPF(channels), None
            head = [ConvBlock(head_channels, 256, 1), ConvBlock(256, head_channels, 3)]
            head += [ConvBlock(head_channels, 256, 1), ConvBlock(256, head_channels, 3)]
        else:
            self.neck = nn.Sequential(
                ConvBlock(channels, neck_channels, 1),
                SPPF(neck_channels),
                ConvBlock(neck_channels, neck_channels, 3),
                ConvBlock(neck_channels, head_channels, 1, activation="linear"),
            )
            self.lateral = ConvBlock(channels // 2, head_channels, 1)
            head = [
                ConvBlock(head_channels, head_channels, 3),
                ConvBlock(head_channels, head_channels, 3),
            ]
        self.head = nn.Sequential(*head)
        self.output = nn.Conv2d(head_channels, 5 + class_count, 1)
        nn.init.normal_(self.output.weight, std=0.01)
        assert self.output.bias is not None
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias[4], -4.0)  # a low objectness prior
        self.box_decoders = {"output": AnchorFreeDecoder(class_count, stride)}
        self.stages = [[f"backbone.{index}"] for index in range(len(self.backbone))]

    def forward(self, x: Tensor) -> list[Tensor]:
        """Pixels (N, 3, H, W) -> one raw grid (N, 5 + class_count, H/stride, W/stride)."""
        for stage in self.backbone:
            penultimate, x = x, stage(x)
        x = self.neck(x)
        if self.lateral:
            x = self.lateral(penultimate, functional.interpolate(x, penultimate.shape[2:]))
        return [self.output(self.head(x))]
