"""A network as a list of layers. Kinds, options and defaults are those of Darknet's .cfg files."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

Activation = Literal["leaky", "linear", "logistic", "mish", "relu"]


class _Layer(BaseModel, frozen=True, extra="forbid", populate_by_name=True):
    pass


class Convolutional(_Layer, frozen=True):
    kind: Literal["convolutional"] = "convolutional"
    filters: PositiveInt = 1
    size: PositiveInt = 1
    stride: PositiveInt = 1
    pad: bool = False  # overrides `padding` with `size // 2`
    padding: NonNegativeInt = 0
    groups: PositiveInt = 1
    batch_normalize: bool = False
    activation: Activation = "logistic"


class Local(_Layer, frozen=True):
    """A convolution with separate weights at each output position."""

    kind: Literal["local"] = "local"
    filters: PositiveInt = 1
    size: PositiveInt = 1
    stride: PositiveInt = 1
    pad: bool = False  # pads each side by one pixel
    activation: Activation = "logistic"


class Connected(_Layer, frozen=True):
    kind: Literal["connected"] = "connected"
    output: PositiveInt = 1
    batch_normalize: bool = False
    activation: Activation = "logistic"


class Maxpool(_Layer, frozen=True):
    kind: Literal["maxpool"] = "maxpool"
    stride: PositiveInt = 1
    size: PositiveInt | None = None  # defaults to `stride`
    padding: NonNegativeInt | None = None  # the total of both sides; defaults to `size - 1`


class Dropout(_Layer, frozen=True):
    kind: Literal["dropout"] = "dropout"
    probability: float = Field(default=0.5, ge=0, le=1)


class Route(_Layer, frozen=True):
    """Concatenates earlier layers' channels. Negative indices are relative to this layer.

    Each layer's channels are split into `groups` equal parts, and only part `group_id` is used.
    """

    kind: Literal["route"] = "route"
    layers: tuple[int, ...] = Field(min_length=1)
    # Defaults are not serialized, so the hashes of models without grouped routes do not change.
    groups: PositiveInt = Field(default=1, exclude_if=lambda groups: groups == 1)
    group_id: NonNegativeInt = Field(default=0, exclude_if=lambda group_id: group_id == 0)


class Shortcut(_Layer, frozen=True):
    kind: Literal["shortcut"] = "shortcut"
    source: int = Field(alias="from")
    activation: Activation = "linear"


class Upsample(_Layer, frozen=True):
    kind: Literal["upsample"] = "upsample"
    stride: PositiveInt = 2


class Reorg(_Layer, frozen=True):
    kind: Literal["reorg"] = "reorg"
    stride: PositiveInt = 1


class Detection(_Layer, frozen=True):
    """YOLOv1's output: `num` boxes in each of `side` x `side` cells."""

    kind: Literal["detection"] = "detection"
    classes: PositiveInt = 1
    num: PositiveInt = 1
    side: PositiveInt = 7
    softmax: bool = False
    sqrt: bool = False

    @property
    def input_count(self) -> int:
        return self.side**2 * (5 * self.num + self.classes)


class Region(_Layer, frozen=True):
    """YOLOv2's output. Anchors are in cells."""

    kind: Literal["region"] = "region"
    classes: PositiveInt = 20
    num: PositiveInt = 1
    anchors: tuple[PositiveFloat, ...]
    softmax: bool = False

    @property
    def input_count(self) -> int:
        return self.num * (5 + self.classes)


class Yolo(_Layer, frozen=True):
    """An output of YOLOv3 or v4. Anchors are in pixels, and `mask` indexes those it uses."""

    kind: Literal["yolo"] = "yolo"
    classes: PositiveInt = 20
    num: PositiveInt = 1
    anchors: tuple[PositiveFloat, ...]
    mask: tuple[NonNegativeInt, ...] = ()  # empty selects all anchors
    scale_x_y: PositiveFloat = 1

    @property
    def input_count(self) -> int:
        return (len(self.mask) or self.num) * (5 + self.classes)


Output = Detection | Region | Yolo
Weighted = Convolutional | Local | Connected
Layer = Annotated[
    Weighted | Maxpool | Dropout | Route | Shortcut | Upsample | Reorg | Output,
    Field(discriminator="kind"),
]


def resize_output_layers(layers: tuple[Layer, ...], class_count: int) -> tuple[Layer, ...]:
    """Return `layers` with each output layer and its preceding layer sized for `class_count`."""
    resized = list(layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Output):
            resized[index] = output = layer.model_copy(update={"classes": class_count})
            previous_layer = layers[index - 1]
            field = "output" if isinstance(previous_layer, Connected) else "filters"
            resized[index - 1] = previous_layer.model_copy(update={field: output.input_count})
    return tuple(resized)
