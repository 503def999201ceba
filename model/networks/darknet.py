"""A network that is built from a list of Darknet layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from model import darknet_layers
from model.darknet_layers import Layer
from model.errors import LayerError
from model.networks.base import Network
from model.networks.blocks import LEAKY_RELU_SLOPE, ConvBlock
from model.networks.box_decoders import AnchorDecoder, BoxDecoder, YoloV1Decoder
from model.networks.darknet_modules import (
    Add,
    ChannelSlice,
    Concatenate,
    Dense,
    LocallyConnected,
    PaddedMaxPool,
    Reorg,
)
from model.types import Size

Shape = tuple[int, int, int]  # channels, height, width


class Darknet(Network):
    """The network of `layers` for inputs of `input_size` (width, height), with random weights.

    Raises:
        LayerError: A layer is incompatible with its inputs, or there is no output layer.
    """

    def __init__(self, layers: Sequence[Layer], input_size: Size) -> None:
        super().__init__()
        self.layers, self.box_decoders = nn.ModuleList(), {}
        self.fixed_size = any(
            isinstance(layer, darknet_layers.Connected | darknet_layers.Local) for layer in layers
        )
        # Tensor 0 is the network's input, and tensor i + 1 is the output of layer i.
        self.shapes: list[Shape] = [(3, input_size[1], input_size[0])]
        self._input_indices: list[list[int]] = []  # by layer: the tensors that it reads
        for index, layer in enumerate(layers):
            try:
                self._input_indices.append(_resolve_input_indices(layer, index))
                input_shapes = [self.shapes[source] for source in self._input_indices[-1]]
                if isinstance(layer, darknet_layers.Output):
                    self._append_decoder(layer, input_size)
                    self.shapes.append(input_shapes[0])
                else:
                    module, output_shape = _build_layer(layer, input_shapes)
                    self.layers.append(module)
                    self.shapes.append(output_shape)
            except ValueError as error:
                raise LayerError(index, f"invalid [{layer.kind}] layer: {error}") from None
        if not self.box_decoders:
            raise LayerError(len(layers) - 1, "there is no [detection], [region] or [yolo] layer")
        self._last_use = {
            source: index for index, sources in enumerate(self._input_indices) for source in sources
        }
        self.stages = self._group_layers_by_stride()

    def forward(self, x: Tensor) -> list[Tensor]:
        """Normalized pixels (N, 3, H, W) -> the input of each output layer."""
        live, outputs = {0: x}, []
        layers = zip(self.layers, self._input_indices, strict=True)
        for index, (module, sources) in enumerate(layers):
            if isinstance(module, BoxDecoder):
                outputs.append(live[index])
                live[index + 1] = live[index]
            else:
                live[index + 1] = module(*(live[source] for source in sources))
            live = {key: value for key, value in live.items() if self._last_use.get(key, 0) > index}
        return outputs

    def _append_decoder(self, layer: darknet_layers.Output, input_size: Size) -> None:
        output_conv = self.layers[-1] if self.layers else None
        if not isinstance(output_conv, ConvBlock):
            raise ValueError("the previous layer must be [convolutional] or [connected]")
        decoder = _build_decoder(layer, self.shapes[-1], input_size)
        output_conv.skip_quantization = True
        with torch.no_grad():  # initialize to near-zero logits, with a low objectness prior
            output_conv.conv.weight *= 0.05
            if isinstance(decoder, AnchorDecoder) and output_conv.conv.bias is not None:
                output_conv.conv.bias.view(len(decoder.anchors), -1)[:, 4] = -5
        self.box_decoders[f"layers.{len(self.layers) - 1}"] = decoder
        self.layers.append(decoder)

    def _group_layers_by_stride(self) -> list[list[str]]:
        """Return the names of the leading layers whose output strides are up to 2, 4, 8 and 16."""
        stages: list[list[str]] = [[], [], [], []]
        for index, (_, height, _) in enumerate(self.shapes[1:]):
            stage = max(1, round(math.log2(self.shapes[0][1] / height))) - 1
            if stage >= len(stages) or f"layers.{index}" in self.box_decoders:
                break
            stages[stage].append(f"layers.{index}")
        return stages


def _resolve_input_indices(layer: Layer, index: int) -> list[int]:
    """Return the indices into `Darknet.shapes` of the tensors that layer `index` reads."""
    match layer:
        case darknet_layers.Route():
            references = layer.layers
        case darknet_layers.Shortcut():
            references = (-1, layer.source)
        case _:
            return [index]
    for reference in references:
        if not -index <= reference < index:
            raise ValueError(f"layer index {reference} is not one of the {index} previous layers")
    return [reference % index + 1 for reference in references]


def _compute_output_size(
    input_shape: Shape, kernel_size: int, stride: int, total_padding: int
) -> tuple[int, int]:
    """Return the (height, width) of a sliding window's output. Raises ValueError if it is empty."""
    height, width = ((side + total_padding - kernel_size) // stride + 1 for side in input_shape[1:])
    if min(height, width) <= 0:
        raise ValueError(
            f"size={kernel_size} exceeds the input shape {input_shape} with {total_padding} pixels "
            "of padding; reduce size or add padding"
        )
    return height, width


def _build_layer(layer: Layer, input_shapes: list[Shape]) -> tuple[nn.Module, Shape]:
    """Return the module and output shape of a non-output layer. Raises ValueError if invalid."""
    channels, height, width = input_shape = input_shapes[0]
    match layer:
        case darknet_layers.Convolutional(filters=filters, size=size, stride=stride):
            padding = size // 2 if layer.pad else layer.padding
            output_size = _compute_output_size(input_shape, size, stride, 2 * padding)
            block = ConvBlock(
                channels,
                filters,
                size,
                stride,
                activation=layer.activation,
                padding=padding,
                groups=layer.groups,
                norm=layer.batch_normalize,
            )
            return _initialize_weights(block), (filters, *output_size)
        case darknet_layers.Connected(output=output, batch_normalize=norm):
            dense = Dense(math.prod(input_shape), output, 1, activation=layer.activation, norm=norm)
            return _initialize_weights(dense), (output, 1, 1)
        case darknet_layers.Local(size=size):
            if layer.pad and size != 3:
                raise ValueError(f"pad=1 requires size=3, got size={size}")
            output_size = _compute_output_size(input_shape, size, layer.stride, 2 * layer.pad)
            return LocallyConnected(layer, channels, output_size), (layer.filters, *output_size)
        case darknet_layers.Maxpool(stride=stride):
            size = layer.size or stride
            padding = size - 1 if layer.padding is None else layer.padding
            if padding > 2 * size - 2:
                raise ValueError(f"size={size} allows padding up to {2 * size - 2}, got {padding}")
            output_shape = (channels, *_compute_output_size(input_shape, size, stride, padding))
            if (size, stride, padding) == (2, 2, 1):  # the common case needs no padded copy
                return nn.MaxPool2d(2, ceil_mode=True), output_shape
            return PaddedMaxPool(size, stride, padding), output_shape
        case darknet_layers.Dropout():
            return nn.Dropout(layer.probability), input_shape
        case darknet_layers.Route():
            return _build_route(layer, input_shapes)
        case darknet_layers.Shortcut():
            if input_shape != input_shapes[1]:
                raise ValueError(f"inputs must have equal shapes, got {input_shapes}")
            return Add(layer.activation), input_shape
        case darknet_layers.Upsample(stride=stride):
            return nn.Upsample(scale_factor=stride), (channels, height * stride, width * stride)
        case darknet_layers.Reorg(stride=stride):
            if channels % stride**2 or height % stride or width % stride:
                raise ValueError(
                    f"stride={stride} requires an input shape divisible by "
                    f"{(stride**2, stride, stride)}, got {input_shape}"
                )
            return Reorg(stride), (channels * stride**2, height // stride, width // stride)
    raise AssertionError(layer)


def _build_route(layer: darknet_layers.Route, input_shapes: list[Shape]) -> tuple[nn.Module, Shape]:
    """Return the module and output shape of a route. Raises ValueError if it is invalid."""
    (_, height, width), groups = input_shapes[0], layer.groups
    if any(shape[1:] != (height, width) for shape in input_shapes):
        raise ValueError(f"inputs must have equal heights and widths, got {input_shapes}")
    if layer.group_id >= groups:
        raise ValueError(f"group_id must be less than groups={groups}, got {layer.group_id}")
    channel_counts = [shape[0] for shape in input_shapes]
    if any(count % groups for count in channel_counts):
        raise ValueError(f"groups={groups} must divide the channel counts, got {channel_counts}")
    selector = ChannelSlice(groups, layer.group_id) if groups > 1 else nn.Identity()
    module = Concatenate(selector) if len(input_shapes) > 1 else selector
    return module, (sum(channel_counts) // groups, height, width)


def _initialize_weights(block: ConvBlock) -> ConvBlock:
    """Apply He initialization. With torch's default and no batch norm, activations vanish."""
    nn.init.kaiming_uniform_(block.conv.weight, LEAKY_RELU_SLOPE)
    return block


def _build_decoder(layer: darknet_layers.Output, shape: Shape, input_size: Size) -> BoxDecoder:
    """Return the decoder of a raw output of `shape`. Raises ValueError if `layer` is invalid."""
    input_count = math.prod(shape) if isinstance(layer, darknet_layers.Detection) else shape[0]
    if input_count != layer.input_count:
        raise ValueError(f"expected {layer.input_count} inputs, got {input_count}")
    if isinstance(layer, darknet_layers.Detection):
        return YoloV1Decoder(layer, input_size)
    if len(layer.anchors) != 2 * layer.num:
        raise ValueError(
            f"num={layer.num} requires {2 * layer.num} anchor values, got {len(layer.anchors)}"
        )
    anchors = torch.tensor(layer.anchors).view(-1, 2)
    stride = (input_size[0] / shape[2], input_size[1] / shape[1])
    if isinstance(layer, darknet_layers.Region):
        anchors *= torch.tensor(stride)
        return AnchorDecoder(layer.classes, anchors, stride, softmax=layer.softmax)
    mask = list(layer.mask or range(layer.num))
    if max(mask) >= layer.num:
        raise ValueError(f"mask indices must be less than num={layer.num}, got {max(mask)}")
    return AnchorDecoder(
        layer.classes, anchors[mask], stride, softmax=False, scale_xy=layer.scale_x_y
    )
