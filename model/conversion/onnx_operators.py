"""Translation of the ONNX operators that depend on the image into graph nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from model import graph_nodes
from model.conversion.graph_builder import Array, GraphBuilder, Operand
from model.graph_nodes import BinaryFunction, UnaryFunction

ONNX_FLOAT = 1  # TensorProto.FLOAT


@dataclass(frozen=True)
class Operation:
    """An ONNX node that matches its schema. An omitted optional input is None."""

    inputs: list[Operand | None]
    attributes: dict[str, Any]
    output_shapes: list[tuple[int, ...]]
    opset: int

    @property
    def source(self) -> int:
        """The value index of the first input."""
        if not isinstance(self.inputs[0], int):
            raise ValueError("input 0 must depend on the image")
        return self.inputs[0]

    @property
    def operands(self) -> list[Operand]:
        """The inputs that are not omitted."""
        return [operand for operand in self.inputs if operand is not None]

    def get_constant(self, index: int, default: Any = None) -> Array:
        """Return input `index`, which must be a constant, or `default` if it is omitted."""
        operand = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(operand, int):
            raise ValueError(f"input {index} must be a constant")
        return np.asarray(default if operand is None else operand)

    def require_attribute(self, name: str, *supported: Any) -> None:
        """Check that the attribute `name` is absent or one of `supported`."""
        if (value := self.attributes.get(name, supported[0])) not in supported:
            raise ValueError(f"{name}={value!r} is not supported, only {supported[0]!r}")


def _normalize_axis(builder: GraphBuilder, operation: Operation, axis: int) -> int:
    axis %= len(builder.get_shape(operation.operands[0]))
    if axis == 0:
        raise ValueError("it operates on the batch axis")
    return axis


def _read_window(operation: Operation) -> dict[str, Any]:
    operation.require_attribute("auto_pad", "NOTSET", "VALID")
    pads = operation.attributes.get("pads", [0] * 4)
    if len(pads) != 4 or pads[:2] != pads[2:]:
        raise ValueError(f"pads must be symmetric on 2 axes, got {pads}")
    stride = operation.attributes.get("strides", (1, 1))
    return {"inputs": (operation.source,), "stride": stride, "padding": pads[:2]}


def _translate_conv(builder: GraphBuilder, operation: Operation) -> list[int]:
    weight, groups = operation.get_constant(1), operation.attributes.get("group", 1)
    bias = operation.get_constant(2, np.zeros(len(weight)))
    if weight.ndim != 4 or bias.shape != weight.shape[:1]:
        raise ValueError(f"invalid weight shape {weight.shape} or bias shape {bias.shape}")
    if not bias.any() and np.array_equal(weight, np.arange(weight.size).reshape(1, -1, 1, 1)):
        # The expectation over distance bins (DFL) is box decoding, which stays in float32.
        product = builder.add_binary("mul", operation.source, weight)
        return [builder.add_node(graph_nodes.Sum(inputs=(product,), axis=1))]
    node = graph_nodes.Conv(
        in_channels=weight.shape[1] * groups,
        out_channels=weight.shape[0],
        kernel_size=(weight.shape[2], weight.shape[3]),
        dilation=operation.attributes.get("dilations", (1, 1)),
        groups=groups,
        **_read_window(operation),
    )
    return [builder.add_node(node, {"conv.weight": weight, "conv.bias": bias})]


def _translate_max_pool(builder: GraphBuilder, operation: Operation) -> list[int]:
    operation.require_attribute("dilations", [1, 1])
    kernel_size = operation.attributes["kernel_shape"]
    node = graph_nodes.MaxPool(kernel_size=kernel_size, **_read_window(operation))
    return [builder.add_node(node)]


def _translate_resize(builder: GraphBuilder, operation: Operation) -> list[int]:
    operation.require_attribute("mode", "nearest")
    # At integer factors, both of these conventions repeat each element.
    if operation.attributes.get("nearest_mode") == "floor":
        transformation = operation.attributes.get("coordinate_transformation_mode", "half_pixel")
        if transformation != "asymmetric":
            raise ValueError(f"nearest_mode='floor' is not supported with {transformation!r}")
    else:
        operation.require_attribute("nearest_mode", "round_prefer_floor", "round_prefer_ceil")
        operation.require_attribute("coordinate_transformation_mode", "half_pixel")
    shape, output_shape = builder.get_shape(operation.source), operation.output_shapes[0]
    scale = output_shape[-2] // shape[-2], output_shape[-1] // shape[-1]
    return [builder.add_node(graph_nodes.Upsample(inputs=(operation.source,), scale=scale))]


def _translate_unary(
    function: UnaryFunction, builder: GraphBuilder, operation: Operation
) -> list[int]:
    return [builder.add_node(graph_nodes.Unary(inputs=(operation.source,), function=function))]


def _translate_leaky_relu(builder: GraphBuilder, operation: Operation) -> list[int]:
    slope = operation.attributes.get("alpha", 0.01)
    return [builder.add_node(graph_nodes.LeakyRelu(inputs=(operation.source,), slope=slope))]


def _translate_binary(
    function: BinaryFunction, builder: GraphBuilder, operation: Operation
) -> list[int]:
    return [builder.add_binary(function, *operation.operands)]


def _translate_mul(builder: GraphBuilder, operation: Operation) -> list[int]:
    left, right = operation.operands
    if isinstance(left, int):  # exporters write SiLU as x * sigmoid(x)
        sigmoid = graph_nodes.Unary(inputs=(left,), function="sigmoid")
        if builder.get_producer(right) == sigmoid:
            return _translate_unary("silu", builder, operation)
    return _translate_binary("mul", builder, operation)


def _translate_concat(builder: GraphBuilder, operation: Operation) -> list[int]:
    axis = _normalize_axis(builder, operation, operation.attributes["axis"])
    return [builder.add_concat(axis, *map(builder.add_operand, operation.operands))]


def _translate_split(builder: GraphBuilder, operation: Operation) -> list[int]:
    axis = _normalize_axis(builder, operation, operation.attributes.get("axis", 0))
    bounds = accumulate((shape[axis] for shape in operation.output_shapes), initial=0)
    return [builder.add_slice(operation.source, axis, *pair) for pair in pairwise(bounds)]


def _translate_slice(builder: GraphBuilder, operation: Operation) -> list[int]:
    output, shape = operation.source, builder.get_shape(operation.source)
    starts, stops = operation.get_constant(1).tolist(), operation.get_constant(2).tolist()
    axes = operation.get_constant(3, range(len(starts))).tolist()
    steps = operation.get_constant(4, [1] * len(starts)).tolist()
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        output = builder.add_slice(output, axis % len(shape), *slice(*bounds).indices(shape[axis]))
    return [output]


def _translate_reshape(builder: GraphBuilder, operation: Operation) -> list[int]:
    shape = operation.output_shapes[0][1:]
    return [builder.add_node(graph_nodes.Reshape(inputs=(operation.source,), shape=shape))]


def _translate_transpose(builder: GraphBuilder, operation: Operation) -> list[int]:
    first_axis, *axes = operation.attributes.get("perm", [-1])
    if first_axis != 0:
        raise ValueError("it moves the batch axis")
    return [builder.add_node(graph_nodes.Transpose(inputs=(operation.source,), axes=tuple(axes)))]


def _translate_softmax(builder: GraphBuilder, operation: Operation) -> list[int]:
    is_flattening = operation.opset < 13  # it then normalizes over all axes from `axis` on
    default_axis = 1 if is_flattening else -1
    axis = _normalize_axis(builder, operation, operation.attributes.get("axis", default_axis))
    if is_flattening and axis != len(operation.output_shapes[0]) - 1:
        raise ValueError(f"before opset 13, axis must be the last, got {axis}")
    return [builder.add_node(graph_nodes.Softmax(inputs=(operation.source,), axis=axis))]


def _translate_identity(builder: GraphBuilder, operation: Operation) -> list[int]:
    operation.require_attribute("to", ONNX_FLOAT)
    return [operation.source]


# Each translator appends nodes, and returns the value index of each output. It raises ValueError
# for a form of the operator that it does not support.
TRANSLATORS: dict[str, Callable[[GraphBuilder, Operation], list[int]]] = {
    "Add": partial(_translate_binary, "add"),
    "Cast": _translate_identity,
    "Concat": _translate_concat,
    "Conv": _translate_conv,
    "Div": partial(_translate_binary, "div"),
    "Exp": partial(_translate_unary, "exp"),
    "Flatten": _translate_reshape,
    "HardSwish": partial(_translate_unary, "hardswish"),
    "Identity": _translate_identity,
    "LeakyRelu": _translate_leaky_relu,
    "MatMul": partial(_translate_binary, "matmul"),
    "MaxPool": _translate_max_pool,
    "Mul": _translate_mul,
    "Pow": partial(_translate_binary, "pow"),
    "Relu": partial(_translate_unary, "relu"),
    "Reshape": _translate_reshape,
    "Resize": _translate_resize,
    "Sigmoid": partial(_translate_unary, "sigmoid"),
    "Slice": _translate_slice,
    "Softmax": _translate_softmax,
    "Split": _translate_split,
    "Squeeze": _translate_reshape,
    "Sub": partial(_translate_binary, "sub"),
    "Transpose": _translate_transpose,
    "Unsqueeze": _translate_reshape,
}
