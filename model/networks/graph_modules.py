"""The torch module of each graph node, and the inference of its output shape."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from model import graph_nodes
from model.graph_nodes import MAX_ELEMENT_COUNT, Node

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "div": torch.div,
    "exp": torch.exp,
    "hardswish": functional.hardswish,
    "matmul": torch.matmul,
    "mul": torch.mul,
    "pow": torch.pow,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "sub": torch.sub,
}


class ValueInfo(NamedTuple):
    """The `shape` of a graph value, and whether it is the same for every image."""

    shape: tuple[int, ...]
    is_constant: bool = False


class ConstantModule(nn.Module):
    """Returns its buffer as `shape`. The buffer is flat, so that no memory format applies to it."""

    value: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("value", torch.zeros(math.prod(shape)))

    def forward(self) -> Tensor:
        return self.value.view(self.shape)


class GraphConv(nn.Module):
    """A convolution whose input int8 quantizes, unless `skip_quantization`."""

    def __init__(self, node: graph_nodes.Conv) -> None:
        super().__init__()
        self.conv = nn.Conv2d(**node.model_dump(exclude={"kind", "inputs"}))
        self.skip_quantization = False

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv(x)
        return out


class StatelessModule(nn.Module):
    """Computes a `node` that has no weights."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        match node := self.node:
            case graph_nodes.Unary() | graph_nodes.Binary():
                return FUNCTIONS[node.function](x, *others)
            case graph_nodes.LeakyRelu():
                return functional.leaky_relu(x, node.slope)
            case graph_nodes.MaxPool():
                return functional.max_pool2d(x, node.kernel_size, node.stride, node.padding)
            case graph_nodes.Upsample():
                return functional.interpolate(x, scale_factor=tuple(map(float, node.scale)))
            case graph_nodes.Concat():
                return torch.cat([x, *others], node.axis)
            case graph_nodes.Slice():
                return x[(*[slice(None)] * node.axis, slice(node.start, node.stop, node.step))]
            case graph_nodes.Reshape():
                return x.reshape(-1, *node.shape)
            case graph_nodes.Transpose():
                return x.permute(0, *node.axes)
            case graph_nodes.Softmax():
                return x.softmax(node.axis)
            case graph_nodes.Sum():
                return x.sum(node.axis, keepdim=True)
        raise TypeError(f"a {node.kind} node has weights")


def build_node_module(node: Node) -> nn.Module:
    """Build the module that maps the inputs of `node` to its output."""
    if isinstance(node, graph_nodes.Constant):
        return ConstantModule(node.shape)
    return GraphConv(node) if isinstance(node, graph_nodes.Conv) else StatelessModule(node)


def infer_output(node: Node, values: Sequence[ValueInfo]) -> ValueInfo:
    """Infer the output of `node` from the `values` that precede it, without allocating tensors.

    Raises:
        ValueError: The inputs do not fit `node`, it would mix the images of a batch, or its output
            is empty or too large.
    """
    if any(index >= len(values) for index in node.inputs):
        raise ValueError(f"inputs {node.inputs} must be below {len(values)}")
    inputs = [values[index] for index in node.inputs]
    _validate_batch_axis(node, inputs)
    try:
        with torch.device("meta"), torch.no_grad():
            output = build_node_module(node)(*(torch.empty(value.shape) for value in inputs))
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
        shapes = ", ".join(str(value.shape) for value in inputs)
        raise ValueError(f"invalid for input shapes {shapes}: {error}") from error
    shape = tuple(output.shape)
    if not 0 < math.prod(shape) <= MAX_ELEMENT_COUNT:
        raise ValueError(f"the output must have 1 to {MAX_ELEMENT_COUNT} elements, got {shape}")
    return ValueInfo(shape, is_constant=not inputs)


def _validate_batch_axis(node: Node, inputs: Sequence[ValueInfo]) -> None:
    """Check that axis 0 of the output of `node` is axis 0 of each input that is not constant."""
    if not inputs:
        return
    shapes = [value.shape for value in inputs if not value.is_constant]
    constant_shapes = [value.shape for value in inputs if value.is_constant]
    if not shapes or (constant_shapes and not isinstance(node, graph_nodes.Binary)):
        raise ValueError("only one operand of an arithmetic operator can be a constant")
    rank = len(shapes[0])
    if getattr(node, "axis", 0) >= rank:
        raise ValueError(f"the axis is out of range for the input shape {shapes[0]}")
    is_spatial = isinstance(node, graph_nodes.Conv | graph_nodes.MaxPool | graph_nodes.Upsample)
    if is_spatial and rank != 4:
        raise ValueError(f"the input must have 4 axes, got {shapes[0]}")
    is_matmul = isinstance(node, graph_nodes.Binary) and node.function == "matmul"
    if (
        any((len(shape), shape[0]) != (rank, shapes[0][0]) for shape in shapes)
        or any(len(s) > rank or (len(s) == rank and s[0] != 1) for s in constant_shapes)
        or (is_matmul and rank < 3)
    ):
        all_shapes = ", ".join(str(value.shape) for value in inputs)
        raise ValueError(f"input shapes {all_shapes} do not share the batch axis")
