"""Translation of an ONNX graph at one input shape: constants are folded, the rest become nodes."""

import math
from collections.abc import Sequence
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from pydantic import ValidationError

from model.conversion.graph_builder import Array, GraphBuilder, Operand
from model.conversion.onnx_operators import TRANSLATORS, Operation
from model.graph_nodes import MAX_ELEMENT_COUNT

MIN_OPSET = 11
MAX_SHAPE_INPUT_SIZE = 64  # a larger constant is data, which determines no output shape
# Operators that are supported only on constants: in shape arithmetic, anchor grids, and the top-k
# selection of an end-to-end model.
CONSTANT_OPERATORS = {
    *("Constant", "ConstantOfShape", "Equal", "Expand", "Floor", "Gather", "GatherElements"),
    *("GatherND", "Min", "Mod", "Range", "ReduceMax", "Shape", "Tile", "TopK", "Where"),
    *("CastLike", "Ceil", "Greater", "Less", "Max", "Neg", "ReduceMin", "ReduceProd", "Sqrt"),
}
QUANTIZED_OPERATORS = {
    *("ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul", "QuantizeLinear"),
}
STANDARD_DOMAINS = ("", "ai.onnx")


class GraphTranslator:
    """Translates the nodes of `model`, whose input `input_name` has `input_shape`.

    `values` maps each ONNX name that is known so far to a constant or a value index of `builder`.
    Float16 becomes float32. The constructor and the methods raise ValueError for an invalid or
    unsupported graph.
    """

    def __init__(
        self, model: onnx.ModelProto, input_name: str, input_shape: tuple[int, ...]
    ) -> None:
        versions = [item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS]
        self._opset = max(versions, default=0)
        if not MIN_OPSET <= self._opset <= (max_opset := onnx.defs.onnx_opset_version()):
            raise ValueError(f"the opset must be {MIN_OPSET} to {max_opset}, got {self._opset}")
        self.builder = GraphBuilder(input_shape)
        self.values: dict[str, Operand] = {input_name: 0}
        for tensor in model.graph.initializer:
            self.values[tensor.name] = _read_tensor(tensor)

    def translate_node(self, node: NodeProto) -> None:
        """Add the outputs of `node` to `values`."""
        try:
            outputs = self._compute_outputs(node)
            self.values.update(zip(node.output, outputs, strict=True))
        except ValidationError as error:
            first = error.errors()[0]
            detail = f"{first['loc'][0]} is {first['input']!r}: {first['msg']}"
            raise ValueError(f"{node.op_type} node {node.name!r}: {detail}") from error
        # The onnx package raises many unrelated types for a malformed node.
        except Exception as error:
            detail = " ".join(str(error).split())[:300]
            raise ValueError(f"{node.op_type} node {node.name!r}: {detail}") from error

    def _compute_outputs(self, node: NodeProto) -> Sequence[Operand]:
        if undefined := [name for name in node.input if name and name not in self.values]:
            raise ValueError(f"the input {undefined[0]!r} is undefined")
        inputs = {name: self.values[name] for name in node.input if name}
        node.domain = ""
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i in (TensorProto.FLOAT16, TensorProto.DOUBLE):
                attribute.i = TensorProto.FLOAT
        output_shapes = self._infer_output_shapes(node, inputs)
        attributes: dict[str, Any] = {item.name: _read_attribute(item) for item in node.attribute}
        if node.op_type == "Shape":
            shape = self.builder.get_shape(inputs[node.input[0]])
            return [np.array(shape[attributes.get("start") : attributes.get("end")], np.int64)]
        if not any(isinstance(operand, int) for operand in inputs.values()):
            return self._evaluate_node(node, inputs)
        if node.op_type not in TRANSLATORS:
            raise ValueError("this operator is supported only on constants")
        operands = [inputs.get(name) for name in node.input]
        operation = Operation(operands, attributes, output_shapes, self._opset)
        outputs = TRANSLATORS[node.op_type](self.builder, operation)
        if (shapes := list(map(self.builder.get_shape, outputs))) != output_shapes:
            raise ValueError(f"unsupported form, with outputs {output_shapes} instead of {shapes}")
        return outputs

    def _infer_output_shapes(
        self, node: NodeProto, inputs: dict[str, Operand]
    ) -> list[tuple[int, ...]]:
        """Check `node` against its schema, and return the shapes that ONNX specifies for it."""
        types, data = {"": onnx.TypeProto()}, {}
        for name, operand in inputs.items():
            dtype = np.dtype(np.float32) if isinstance(operand, int) else operand.dtype
            element_type = helper.np_dtype_to_tensor_dtype(dtype)
            types[name] = helper.make_tensor_type_proto(
                element_type, self.builder.get_shape(operand)
            )
            if not isinstance(operand, int) and operand.size <= MAX_SHAPE_INPUT_SIZE:
                data[name] = numpy_helper.from_array(operand, name)
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", self._opset)]
        )
        shapes = []
        for name in node.output:
            tensor_type = output_types[name].tensor_type
            if not all(dim.HasField("dim_value") for dim in tensor_type.shape.dim):
                raise ValueError(f"the shape of the output {name!r} is not static")
            shapes.append(tuple(dim.dim_value for dim in tensor_type.shape.dim))
            if math.prod(shapes[-1]) > MAX_ELEMENT_COUNT:
                raise ValueError(f"the output {shapes[-1]} exceeds {MAX_ELEMENT_COUNT} elements")
        return shapes

    def _evaluate_node(self, node: NodeProto, inputs: dict[str, Operand]) -> list[Array]:
        graph = helper.make_graph(
            [node],
            "constant",
            [helper.make_empty_tensor_value_info(name) for name in inputs],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        outputs = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, inputs)
        return [_convert_floats(np.asarray(output)) for output in outputs]


def validate_operators(graph: onnx.GraphProto) -> None:
    """Raise ValueError if `graph` is quantized, or has external data or an unknown operator."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors):
        raise ValueError("external data is not supported; save the model as a single file")
    plain_types = ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "TENSOR")
    operators = {
        node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in graph.node
    }
    if operators & QUANTIZED_OPERATORS:
        raise ValueError(
            "a quantized export is not supported; import the float32 export with --calibrate"
        )
    if "NonMaxSuppression" in operators:
        raise ValueError("the operator NonMaxSuppression is not supported; export without NMS")
    if unknown := sorted(operators - TRANSLATORS.keys() - CONSTANT_OPERATORS):
        raise ValueError(f"unsupported operators: {', '.join(map(repr, unknown))}")
    for attribute in attributes:  # graphs and sparse tensors could refer to external data too
        if (type_name := onnx.AttributeProto.AttributeType.Name(attribute.type)) not in plain_types:
            raise ValueError(f"the attribute {attribute.name!r} has unsupported type {type_name}")


def sort_nodes(graph: onnx.GraphProto) -> list[NodeProto]:
    """Sort the nodes topologically, in file order where possible. Raises ValueError for a cycle."""
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    sorter = TopologicalSorter(
        {
            index: [producers[name] for name in node.input if name in producers]
            for index, node in enumerate(graph.node)
        }
    )
    sorter.prepare()
    nodes: list[NodeProto] = []
    ready_indices: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready_indices, index)
        index = heappop(ready_indices)
        nodes.append(graph.node[index])
        sorter.done(index)
    return nodes


def _read_tensor(tensor: TensorProto) -> Array:
    try:
        return _convert_floats(numpy_helper.to_array(tensor))
    except (KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the tensor {tensor.name!r} is malformed: {error}") from error


def _convert_floats(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _read_attribute(attribute: onnx.AttributeProto) -> object:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
