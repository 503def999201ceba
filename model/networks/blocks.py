"""Building blocks that all networks share."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from model.darknet_layers import Activation

LEAKY_RELU_SLOPE = 0.1
ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "leaky": partial(nn.LeakyReLU, LEAKY_RELU_SLOPE, inplace=True),
    "linear": nn.Identity,
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "relu": partial(nn.ReLU, inplace=True),
}


class Block(nn.Module):
    """A module that ends in an activation, which int8 quantizes unless `skip_quantization`."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation, self.skip_quantization = ACTIVATIONS[activation](), False

    def activate(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(x)
        return out


class ConvBlock(Block):
    """A convolution with batch norm (`norm`) or a bias, an optional shortcut and an activation.

    `padding` is per side, and defaults to `kernel_size // 2`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        activation: Activation = "relu",
        padding: int | None = None,
        groups: int = 1,
        norm: bool = True,
    ) -> None:
        super().__init__(activation)
        padding = kernel_size // 2 if padding is None else padding
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=not norm
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels) if norm else nn.Identity()

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """(N, in_channels, H, W) -> (N, out_channels, H', W'), the shape of `shortcut`."""
        x = self.norm(self.conv(x))
        if shortcut is not None:
            x += shortcut
        return self.activate(x)


def fold_batch_norm(module: nn.Module) -> None:
    """Fold each batch norm in `module` into its convolution, in place. For inference only."""
    for block in module.eval().modules():
        if isinstance(block, ConvBlock) and isinstance(block.norm, nn.BatchNorm2d):
            block.conv = fuse_conv_bn_eval(block.conv, block.norm)
            block.norm = nn.Identity()
