"""The YOLO families: recognition by output form, preprocessing, and conversion to candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from model import graph_nodes
from model.config import Resize
from model.conversion.graph_builder import GraphBuilder
from model.networks.graph import find_body, find_dependencies

PADDING = (114, 114, 114)  # in every family


@dataclass(frozen=True)
class Family:
    """The `network` name and preprocessing of a family. Pixels are divided by `std`."""

    network: str
    resize: Resize = "centred"
    std: float = 255
    is_bgr: bool = False


YOLOV5 = Family("onnx-yolov5")
YOLOV8 = Family("onnx-yolov8")  # also YOLOv5u, YOLO11, and YOLO26 with its one-to-many head
END_TO_END = Family("onnx-end-to-end")
YOLOX = Family("onnx-yolox", resize="letterbox", std=1, is_bgr=True)


def add_candidates(builder: GraphBuilder, output: int, *, end_to_end: bool) -> tuple[Family, int]:
    """Recognize the family of the value `output`, and append its conversion to candidates.

    Args:
        builder: The translated graph.
        output: The graph's output; or, if `end_to_end`, the input of its top-k selection.
        end_to_end: Whether `output` is xyxy boxes and scores, (batch, 4 + class_count, cells).

    Returns:
        The family, and the value index of the candidates.

    Raises:
        ValueError: The output has the form of no supported family.
    """
    shape = builder.get_shape(output)
    body = find_body(builder.nodes)
    decoder = [builder.nodes[i - 1] for i in find_dependencies(builder.nodes, [output]) - body]
    raw_shapes = [builder.get_shape(i) for node in decoder for i in node.inputs if i in body]
    grids = sorted({shape[2:] for shape in raw_shapes if len(shape) == 4}, reverse=True)
    cell_count = sum(rows * columns for rows, columns in grids)
    functions = {
        node.function
        for node in decoder
        if isinstance(node, graph_nodes.Unary | graph_nodes.Binary)
    }
    is_decoded = bool(functions - {"sigmoid"})
    if len(shape) == 3 and cell_count and "sigmoid" in functions:
        if shape[2] == cell_count and shape[1] > 4 and is_decoded and "pow" not in functions:
            rows = builder.add_node(graph_nodes.Transpose(inputs=(output,), axes=(2, 1)))
            if end_to_end:
                return END_TO_END, rows
            boxes = _add_corners(builder, *_add_columns(builder, rows, 0, 2, 4))
            return YOLOV8, builder.add_concat(2, *boxes, *_add_columns(builder, rows, 4, shape[1]))
        if shape[1] % cell_count == 0 and shape[2] > 5:
            center, size, objectness, scores = _add_columns(builder, output, 0, 2, 4, 5, shape[2])
            scores = builder.add_binary("mul", scores, objectness)
            if "pow" in functions or (
                shape[1] > cell_count and is_decoded and "exp" not in functions
            ):
                return YOLOV5, builder.add_concat(2, *_add_corners(builder, center, size), scores)
            if shape[1] == cell_count and (not is_decoded or "exp" in functions):
                if not is_decoded:
                    center, size = _add_yolox_decoding(builder, center, size, grids)
                return YOLOX, builder.add_concat(2, *_add_corners(builder, center, size), scores)
    raise ValueError(
        f"the output of shape {shape} is not that of a YOLOv5, YOLOv8, YOLO11, YOLO26 or YOLOX "
        "detection model"
    )


def add_bgr_image(builder: GraphBuilder) -> int:
    """Append the image with its channels reversed, and return its value index."""
    return builder.add_concat(1, *(builder.add_slice(0, 1, i, i + 1) for i in (2, 1, 0)))


def _add_columns(builder: GraphBuilder, rows: int, *bounds: int) -> list[int]:
    return [builder.add_slice(rows, 2, start, stop) for start, stop in pairwise(bounds)]


def _add_corners(builder: GraphBuilder, center: int, size: int) -> list[int]:
    half_size = builder.add_binary("mul", size, np.array(0.5))
    return [
        builder.add_binary("sub", center, half_size),
        builder.add_binary("add", center, half_size),
    ]


def _add_yolox_decoding(
    builder: GraphBuilder, offset: int, log_size: int, grids: Sequence[tuple[int, ...]]
) -> tuple[int, int]:
    """Append the center and size in pixels, for `grids` of (rows, columns) from the finest on."""
    input_height = builder.get_shape(0)[2]
    cells = np.array([(x, y) for grid in grids for y, x in np.ndindex(grid)])
    strides = np.concatenate([np.full((r * c, 1), round(input_height / r)) for r, c in grids])
    center = builder.add_binary("mul", builder.add_binary("add", offset, cells), strides)
    size = builder.add_node(graph_nodes.Unary(inputs=(log_size,), function="exp"))
    return center, builder.add_binary("mul", size, strides)
