"""The model configuration that each model file stores as JSON."""

from operator import not_
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from model.darknet_layers import Layer
from model.graph_nodes import Node

Byte = Annotated[int, Field(ge=0, le=255)]
# Keep the aspect ratio, with the image at the top left or in the center; or stretch to fill.
Resize = Literal["letterbox", "centred", "stretch"]


class ModelConfig(BaseModel, frozen=True, extra="forbid"):
    """A network's architecture, classes and preprocessing. The field names are the file's."""

    name: str
    network: str
    classes: tuple[str, ...] = Field(min_length=1)
    shapes: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(min_length=1)  # width, height
    resize: Resize = "letterbox"
    padding: tuple[Byte, Byte, Byte] = (124, 116, 104)
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    layers: tuple[Layer, ...] = ()  # Darknet layers; empty for the ResNet networks
    cell: Literal[16, 32] = 32  # the grid stride of the ResNet networks, in pixels
    inner: tuple[PositiveInt, ...] = ()  # channels within each block of a pruned ResNet
    backbone: str | None = None  # a key of hub.SOURCES; the file omits its tensors
    # These are serialized only if they are set, so that other models keep their hashes.
    graph: tuple[Node, ...] = Field(default=(), exclude_if=not_)  # of an imported ONNX model
    end_to_end: bool = Field(default=False, exclude_if=not_)  # whether the model needs no NMS
    license: str | None = Field(default=None, exclude_if=not_)
