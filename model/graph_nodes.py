"""The nodes of an imported computation graph, as a model file stores them.

Value 0 is the normalized image, value n is the output of the nth node, and the last value is the
candidates. No node can name axis 0, which is the batch.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

MAX_ELEMENT_COUNT = 1 << 29  # of one tensor, and of all weights together

Length = Annotated[int, Field(ge=1, le=MAX_ELEMENT_COUNT)]
Offset = Annotated[int, Field(ge=0, le=MAX_ELEMENT_COUNT)]
Axis = Annotated[int, Field(ge=1, le=7)]
UnaryFunction = Literal["exp", "hardswish", "relu", "sigmoid", "silu"]
BinaryFunction = Literal["add", "div", "matmul", "mul", "pow", "sub"]


class _Node(BaseModel, frozen=True, extra="forbid"):
    pass


class _SingleInputNode(_Node, frozen=True):
    inputs: tuple[NonNegativeInt]


class Constant(_Node, frozen=True):
    """A tensor of `shape` from the model's weights."""

    kind: Literal["constant"] = "constant"
    inputs: tuple[()] = ()
    shape: tuple[Length, ...]


class Conv(_SingleInputNode, frozen=True):
    """A convolution with a bias. Pairs are (height, width), and `padding` is per side."""

    kind: Literal["conv"] = "conv"
    in_channels: Length
    out_channels: Length
    kernel_size: tuple[Length, Length]
    stride: tuple[Length, Length]
    padding: tuple[Offset, Offset]
    dilation: tuple[Length, Length]
    groups: Length


class MaxPool(_SingleInputNode, frozen=True):
    kind: Literal["maxpool"] = "maxpool"
    kernel_size: tuple[Length, Length]
    stride: tuple[Length, Length]
    padding: tuple[Offset, Offset]


class Upsample(_SingleInputNode, frozen=True):
    """Nearest-neighbor upsampling by the factors `scale` (height, width)."""

    kind: Literal["upsample"] = "upsample"
    scale: tuple[Length, Length]


class Unary(_SingleInputNode, frozen=True):
    kind: Literal["unary"] = "unary"
    function: UnaryFunction


class LeakyRelu(_SingleInputNode, frozen=True):
    kind: Literal["leaky_relu"] = "leaky_relu"
    slope: FiniteFloat


class Binary(_Node, frozen=True):
    kind: Literal["binary"] = "binary"
    inputs: tuple[NonNegativeInt, NonNegativeInt]
    function: BinaryFunction


class Concat(_Node, frozen=True):
    kind: Literal["concat"] = "concat"
    inputs: tuple[NonNegativeInt, ...] = Field(min_length=1)
    axis: Axis


class Slice(_SingleInputNode, frozen=True):
    kind: Literal["slice"] = "slice"
    axis: Axis
    start: Offset
    stop: Length
    step: Length = 1


class Reshape(_SingleInputNode, frozen=True):
    """Reshapes to (-1, *`shape`)."""

    kind: Literal["reshape"] = "reshape"
    shape: tuple[Length, ...] = Field(min_length=1)


class Transpose(_SingleInputNode, frozen=True):
    """Permutes the axes to (0, *`axes`)."""

    kind: Literal["transpose"] = "transpose"
    axes: tuple[Axis, ...]


class Softmax(_SingleInputNode, frozen=True):
    kind: Literal["softmax"] = "softmax"
    axis: Axis


class Sum(_SingleInputNode, frozen=True):
    """Sums over `axis`, which keeps a length of 1."""

    kind: Literal["sum"] = "sum"
    axis: Axis


Node = Annotated[
    Constant
    | Conv
    | MaxPool
    | Upsample
    | Unary
    | LeakyRelu
    | Binary
    | Concat
    | Slice
    | Reshape
    | Transpose
    | Softmax
    | Sum,
    Field(discriminator="kind"),
]
