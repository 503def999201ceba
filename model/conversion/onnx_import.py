"""Conversion of an ONNX export of a YOLO detection model to a checkpoint."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from model.checkpoint import Checkpoint
from model.class_names import read_class_names, validate_unique_class_names
from model.config import ModelConfig, Resize
from model.conversion.graph_builder import Array, Operand
from model.conversion.onnx_families import PADDING, add_bgr_image, add_candidates
from model.conversion.onnx_graph import GraphTranslator, sort_nodes, validate_operators
from model.errors import add_path_to_errors

DEFAULT_SIDE = 640  # of a dynamic input, in every family's exporter
MAX_SIDE = 8192
TASK_NAMES = {
    "classify": "classification",
    "obb": "oriented-box",
    "pose": "pose",
    "segment": "segmentation",
}
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def read_onnx(
    name: str,
    path: Path,
    names_path: Path | None = None,
    resize: Resize | None = None,
    size: int | None = None,
) -> Checkpoint:
    """Read an ONNX model. No other file is opened on its behalf, and no code in it is run.

    Args:
        name: The name of the resulting model.
        path: The .onnx file.
        names_path: A file with one class name per line. By default, the metadata has the names.
        resize: The resize mode. By default it is the family's.
        size: The side of a dynamic input. By default it is the metadata's, or `DEFAULT_SIDE`.

    Raises:
        YolodError: A file is invalid or uses an unsupported feature, or the files do not match.
    """
    classes = read_class_names(names_path) if names_path else None
    with add_path_to_errors(path):
        try:
            model = onnx.load_model_from_string(path.read_bytes())
        except DecodeError as error:
            raise ValueError(f"not an ONNX file: {error}") from error
        if not model.graph.node or not model.graph.output:
            raise ValueError("not an ONNX file: it has no graph")
        metadata = {entry.key: str(entry.value) for entry in model.metadata_props}
        _validate_task(model.graph, metadata)
        validate_operators(model.graph)
        input_name, input_shape = _read_input(model.graph, metadata, size)
        translator = GraphTranslator(model, input_name, input_shape)
        output, end_to_end = _translate_graph(translator, model.graph)
        if metadata.get("end2end") == "True" and not end_to_end:
            raise ValueError("the metadata says end2end, but the graph has no TopK operator")
        builder = translator.builder
        family, candidates = add_candidates(builder, output, end_to_end=end_to_end)
        classes = classes or _read_metadata_names(metadata)
        if len(classes) != (class_count := builder.get_shape(candidates)[2] - 4):
            raise ValueError(
                f"the output has {class_count} classes, but {names_path or 'the metadata'} has "
                f"{len(classes)} names"
            )
        image = add_bgr_image(builder) if family.is_bgr else 0
        nodes, weights = builder.build_graph(candidates, image)
        license_text = "".join(c if c.isprintable() else " " for c in metadata.get("license", ""))
        config = ModelConfig(
            name=name,
            network=family.network,
            classes=classes,
            shapes=((input_shape[3], input_shape[2]),),
            resize=resize or family.resize,
            padding=PADDING,
            mean=(0, 0, 0),
            std=(family.std, family.std, family.std),
            graph=nodes,
            end_to_end=end_to_end,
            license=license_text.strip() or None,
        )
    checkpoint = Checkpoint(config, weights, {})
    checkpoint.build_network()  # validates the graph at batch size 1
    return checkpoint


def _validate_task(graph: onnx.GraphProto, metadata: Mapping[str, str]) -> None:
    task = metadata.get("task", "detect")
    # YOLOv5 stores no task. Its older detection exports add each grid as an output with 5 axes.
    ranks = [len(output.type.tensor_type.shape.dim) for output in graph.output]
    if task == "detect" and ranks in ([2], [3, 4]):
        task = "classify" if ranks == [2] else "segment"
    if task != "detect":
        raise ValueError(
            f"{TASK_NAMES.get(task, repr(task))} models are not supported, only detection models"
        )


def _read_input(
    graph: onnx.GraphProto, metadata: Mapping[str, str], size: int | None
) -> tuple[str, tuple[int, int, int, int]]:
    """Return the name of the image input, and its shape with each dynamic axis resolved."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1:
        raise ValueError(f"expected 1 input, got {len(inputs)}")
    tensor_type = inputs[0].type.tensor_type
    shape = [max(dim.dim_value, 0) for dim in tensor_type.shape.dim]  # 0 if dynamic
    if tensor_type.elem_type not in FLOAT_TYPES or len(shape) != 4 or shape[1] not in (0, 3):
        raise ValueError(
            "the input must be float32 or float16 of shape (batch, 3, height, width), got "
            f"{onnx.helper.printable_type(inputs[0].type)} of shape {shape}"
        )
    match size or _parse_metadata(metadata, "imgsz") or DEFAULT_SIDE:
        case int(height):
            width = height
        case [int(height), int(width)]:
            pass
        case value:
            raise ValueError(f"the metadata's imgsz must be [height, width], got {value!r}")
    height, width = shape[2] or height, shape[3] or width
    if size and shape[2] and shape[3] and (height, width) != (size, size):
        raise ValueError(f"--size is {size}, but the input is fixed at {width}x{height}")
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"input sides must be 1 to {MAX_SIDE}, got {width}x{height}")
    return inputs[0].name, (shape[0] or 1, 3, height, width)


def _parse_metadata(metadata: Mapping[str, str], key: str) -> object:
    """Parse the Python literal at `key`, or return None if there is none."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(f"the metadata's {key} is malformed: {metadata[key][:80]!r}") from error


def _read_metadata_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    names = _parse_metadata(metadata, "names")
    if isinstance(names, dict):
        names = [names.get(class_id) for class_id in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise ValueError("the metadata has no valid class names; pass --names FILE")
    try:
        return validate_unique_class_names(map(str, names))
    except ValueError as error:
        raise ValueError(f"{error}; pass --names FILE") from error


def _translate_graph(translator: GraphTranslator, graph: onnx.GraphProto) -> tuple[int, bool]:
    """Return the value index of the output of `graph`, and whether the model is end-to-end.

    An end-to-end model's top-k selection is omitted, since postprocessing does the same. It is
    evaluated once on a test input instead, to prove that it does nothing else.
    """
    nodes = sort_nodes(graph)
    selection_name = _find_selection_input(nodes)
    selection_input: Operand | None = None
    for node in nodes:
        translator.translate_node(node)
        if selection_name in node.output:
            selection_input = translator.values[selection_name]
            probe = _make_selection_probe(translator.builder.get_shape(selection_input))
            translator.values[selection_name] = probe
    output = translator.values.get(graph.output[0].name)
    if isinstance(selection_input, int):
        _validate_selection(probe, output)
        return selection_input, True
    if not isinstance(output, int):
        raise ValueError("the output does not depend on the image")
    return output, False


def _find_selection_input(nodes: Sequence[onnx.NodeProto]) -> str:
    """Return the name of the Concat output that the first TopK ranks, or "" if there is none."""
    producers = {name: node for node in nodes for name in node.output if name}
    node = next((node for node in nodes if node.op_type == "TopK"), None)
    while node and node.input and node.output:
        if node.op_type == "Concat":
            return str(node.output[0])
        node = producers.get(node.input[0])
    return ""


def _make_selection_probe(shape: tuple[int, ...]) -> Array:
    """Make boxes and scores of `shape` (batch, 4 + class_count, cells), with one class per cell."""
    if len(shape) != 3 or shape[1] <= 4:
        raise ValueError(f"TopK must select from (batch, 4 + class_count, cells), got {shape}")
    probe, cells = np.zeros(shape, np.float32), np.arange(shape[2])
    probe[:, :4] = cells + np.arange(4)[:, None]
    probe[:, 4 + cells % (shape[1] - 4), cells] = 1 - cells / shape[2]
    return probe


def _validate_selection(probe: Array, output: Operand | None) -> None:
    boxes, scores = probe[0, :4].T, probe[0, 4:].T  # already in descending score order
    expected = np.column_stack([boxes, scores.max(1), scores.argmax(1)])
    if not (
        isinstance(output, np.ndarray)
        and output.ndim == 3
        and np.array_equal(output[0], expected[: output.shape[1]])
    ):
        raise ValueError("the TopK output is not the best rows of x1, y1, x2, y2, score and class")
