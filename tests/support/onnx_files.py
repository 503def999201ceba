"""Small ONNX graphs with seeded weights, in the output form of each YOLO family."""

import numpy as np
import onnx
import openvino as ov
from onnx import TensorProto, helper, numpy_helper

FAMILIES = ("yolov5", "yolov8", "end-to-end", "yolox")
CLASSES = ("ant", "bee", "cow")
WIDTH, HEIGHT, STRIDES = 96, 64, (8, 16)
TOP_K, BIN_COUNT, CHANNEL_COUNT = 20, 4, 8
LICENSE = "AGPL-3.0 License"


class GraphWriter:
    def __init__(self, dtype, batch_size):
        self.nodes, self.initializers, self.dtype = [], [], dtype
        self.batch_size, self.rng = batch_size, np.random.default_rng(0)

    def add(self, operator, *inputs, output_count=1, **attributes):
        """Append a node. Inputs that are not names become initializers."""
        names = [item if isinstance(item, str) else self.add_initializer(item) for item in inputs]
        name = f"{operator}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def add_initializer(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64:  # values that both dtypes represent exactly
            array = array.astype(np.float16).astype(self.dtype)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_conv(self, x, in_channels, out_channels, size=1, stride=1, gain=1.5):
        shape = out_channels, in_channels, size, size
        weight = self.rng.normal(0, gain / size / in_channels**0.5, shape)
        bias = self.rng.normal(0, 0.3, out_channels)
        return self.add("Conv", x, weight, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    def add_silu(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x))

    def add_reshape(self, x, *shape):
        """Reshape with a constant batch size if it is static, or else with shape arithmetic."""
        if isinstance(self.batch_size, int):
            return self.add("Reshape", x, [self.batch_size, *shape])
        batch_size = self.add("Gather", self.add("Shape", x), [0])
        return self.add("Reshape", x, self.add("Concat", batch_size, shape, axis=0))


def add_backbone(writer, input_gain):
    """Return a feature map per stride, through pooling, upsampling, a split and attention."""
    add, count = writer.add, CHANNEL_COUNT
    even_rows = add("Slice", "images", [0], [2**62], [2], [2])
    x = add("Slice", even_rows, [1], [2**62], [-1], [2])
    x = writer.add_silu(writer.add_conv(x, 3, count, 3, 2, 3 * input_gain))
    fine = writer.add_silu(writer.add_conv(x, count, count, 3, 2))
    coarse = add("LeakyRelu", writer.add_conv(fine, count, 2 * count, 3, 2), alpha=0.1)
    query, value = add("Split", writer.add_reshape(coarse, 2 * count, -1), axis=1, output_count=2)
    logits = add("MatMul", add("Transpose", query, perm=[0, 2, 1]), query)
    attended = add("MatMul", value, add("Softmax", add("Mul", logits, 0.125), axis=-1))
    coarse = writer.add_reshape(add("Add", value, attended), count, HEIGHT // 16, WIDTH // 16)
    pooled = add("MaxPool", coarse, kernel_shape=[3, 3], pads=[1] * 4)
    resize_options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    upsampled = add("Resize", pooled, "", np.float32([1, 1, 2, 2]), **resize_options)
    merged = writer.add_conv(add("Concat", fine, upsampled, axis=1), 2 * count, count)
    return [writer.add_silu(merged), coarse]


def make_cells(stride):
    """Return the (column, row) of each cell, shaped (cell_count, 2)."""
    return np.array([(x, y) for y, x in np.ndindex(HEIGHT // stride, WIDTH // stride)], float)


CELLS = np.concatenate([make_cells(stride) for stride in STRIDES])
CELL_STRIDES = np.concatenate([np.full((len(make_cells(s)), 1), float(s)) for s in STRIDES])


def add_head(writer, features, channel_count):
    """Return the raw outputs of all cells, (batch, channel_count, cell_count)."""
    grids = [writer.add_conv(x, CHANNEL_COUNT, channel_count) for x in features]
    rows = [writer.add_reshape(grid, channel_count, -1) for grid in grids]
    return writer.add("Concat", *rows, axis=2)


def add_yolov5_head(writer, features):
    add, levels, row_length = writer.add, [], 5 + len(CLASSES)
    for x, stride in zip(features, STRIDES, strict=True):
        grid_shape = HEIGHT // stride, WIDTH // stride
        raw = writer.add_conv(x, CHANNEL_COUNT, 3 * row_length)
        raw = writer.add_reshape(raw, 3, row_length, *grid_shape)
        y = add("Sigmoid", add("Transpose", raw, perm=[0, 1, 3, 4, 2]))
        xy, wh, scores = add("Split", y, [2, 2, row_length - 4], axis=4, output_count=3)
        cells = make_cells(stride).reshape(1, 1, *grid_shape, 2) - 0.5
        xy = add("Mul", add("Add", add("Mul", xy, 2.0), cells), float(stride))
        anchors = np.arange(1.0, 7).reshape(1, 3, 1, 1, 2) * stride
        wh = add("Mul", add("Pow", add("Mul", wh, 2.0), 2.0), anchors)
        levels.append(writer.add_reshape(add("Concat", xy, wh, scores, axis=4), -1, row_length))
    return add("Concat", *levels, axis=1)


def add_yolov8_head(writer, features, end_to_end):
    add = writer.add
    bins = writer.add_reshape(add_head(writer, features, 4 * BIN_COUNT), 4, BIN_COUNT, -1)
    bins = add("Softmax", add("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    distances = add("Conv", bins, np.arange(float(BIN_COUNT)).reshape(1, -1, 1, 1))
    before, after = add("Split", writer.add_reshape(distances, 4, -1), axis=1, output_count=2)
    centers = CELLS.T[None] + 0.5
    pair = add("Sub", centers, before), add("Add", centers, after)
    if not end_to_end:
        pair = add("Div", add("Add", *pair), 2.0), add("Sub", pair[1], pair[0])
    boxes = add("Mul", add("Concat", *pair, axis=1), CELL_STRIDES.T)
    output = add("Concat", boxes, add("Sigmoid", add_head(writer, features, len(CLASSES))), axis=1)
    return add_top_k(writer, output) if end_to_end else output


def add_top_k(writer, output):
    add, class_count = writer.add, len(CLASSES)
    rows = add("Transpose", output, perm=[0, 2, 1])
    boxes, scores = add("Split", rows, [4, class_count], axis=-1, output_count=2)
    scores, indices = add("TopK", add("Flatten", scores), [TOP_K], output_count=2)
    scores, indices = add("Unsqueeze", scores, [2]), add("Unsqueeze", indices, [2])
    cell_indices = add("Expand", add("Div", indices, class_count), [1, 1, 4])
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(writer.dtype))
    class_ids = add("Cast", add("Mod", indices, class_count), to=element_type)
    boxes = add("GatherElements", boxes, cell_indices, axis=1)
    return add("Concat", boxes, scores, class_ids, axis=-1)


def add_yolox_head(writer, features):
    scores = writer.add("Sigmoid", add_head(writer, features, 1 + len(CLASSES)))
    raw = writer.add("Concat", add_head(writer, features, 4), scores, axis=1)
    return writer.add("Transpose", raw, perm=[0, 2, 1])


def build_model(family, dtype=np.float32, shape=(1, 3, HEIGHT, WIDTH), **metadata):
    """Build a model of `family` whose input has `shape`, in which a string is a dynamic axis."""
    writer = GraphWriter(dtype, shape[0])
    features = add_backbone(writer, 1 / 255 if family == "yolox" else 1)
    if family == "yolox":
        output = add_yolox_head(writer, features)
    else:
        names = str(dict(enumerate(CLASSES)))
        metadata = {"names": names, "imgsz": str([HEIGHT, WIDTH]), "license": LICENSE} | metadata
        if family == "yolov5":
            output = add_yolov5_head(writer, features)
        else:
            output = add_yolov8_head(writer, features, family == "end-to-end")
    element_type = TensorProto.FLOAT16 if dtype == np.float16 else TensorProto.FLOAT
    graph = helper.make_graph(
        writer.nodes,
        family,
        [helper.make_tensor_value_info("images", element_type, shape)],
        [helper.make_tensor_value_info(output, element_type, [None] * 3)],
        writer.initializers,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, metadata)
    return model


def write_model(directory, model):
    """Write `model` and a file of `CLASSES`, and return both paths."""
    model_path, names_path = directory / "model.onnx", directory / "names.txt"
    model_path.write_bytes(model.SerializeToString())
    names_path.write_text("\n".join(CLASSES))
    return model_path, names_path


def run_model(model: onnx.ModelProto, x):
    """Return the output of `model` for the batch `x`, computed by OpenVINO's own ONNX frontend."""
    core = ov.Core()
    graph = core.read_model(model.SerializeToString(), b"")
    return core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def compute_expected_candidates(family, pixels):
    """Apply the family's own normalization and decoding to RGB `pixels` (HEIGHT, WIDTH, 3)."""
    x = pixels[..., ::-1] if family == "yolox" else pixels / 255
    output = run_model(build_model(family), x.transpose(2, 0, 1)[None].astype(np.float32))[0]
    rows = output.T if family == "yolov8" else output
    center, size = rows[:, :2], rows[:, 2:4]
    if family == "yolox":
        center, size = (center + CELLS) * CELL_STRIDES, np.exp(size) * CELL_STRIDES
    scores = rows[:, 4:] if family == "yolov8" else rows[:, 4:5] * rows[:, 5:]
    return np.hstack([center - size / 2, center + size / 2, scores])
