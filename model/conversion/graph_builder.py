"""Incremental construction of a computation graph and its weights."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model import graph_nodes
from model.graph_nodes import BinaryFunction, Node
from model.networks.graph import find_dependencies
from model.networks.graph_modules import ValueInfo, infer_output

Array = NDArray[Any]
Operand = int | Array  # a value index, or a constant


class GraphBuilder:
    """Appends nodes to a graph whose value 0 has `input_shape`. Each `add_*` returns a value index.

    Those methods raise ValueError if the node is invalid for its inputs.
    """

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self.nodes: list[Node] = []
        self._values = [ValueInfo(input_shape)]
        self._weights: list[dict[str, Array]] = []

    def get_shape(self, operand: Operand) -> tuple[int, ...]:
        """Return the shape of a value or a constant."""
        return self._values[operand].shape if isinstance(operand, int) else operand.shape

    def get_producer(self, operand: Operand) -> Node | None:
        """Return the node that computes `operand`, or None for the image or a constant."""
        return self.nodes[operand - 1] if isinstance(operand, int) and operand else None

    def add_node(self, node: Node, weights: dict[str, Array] | None = None) -> int:
        """Append `node`, with `weights` by their keys in the state dict of its module."""
        if not all(np.isfinite(array).all() for array in (weights or {}).values()):
            raise ValueError("the weights contain NaN or infinity")
        self._values.append(infer_output(node, self._values))
        self.nodes.append(node)
        self._weights.append(weights or {})
        return len(self.nodes)

    def add_operand(self, operand: Operand) -> int:
        """Append a node for `operand` if it is a constant."""
        if isinstance(operand, int):
            return operand
        return self.add_node(graph_nodes.Constant(shape=operand.shape), {"value": operand.ravel()})

    def add_binary(self, function: BinaryFunction, left: Operand, right: Operand) -> int:
        """Append `function(left, right)`."""
        inputs = self.add_operand(left), self.add_operand(right)
        return self.add_node(graph_nodes.Binary(inputs=inputs, function=function))

    def add_slice(self, source: int, axis: int, start: int, stop: int, step: int = 1) -> int:
        """Append the slice `start:stop:step` of `source` on `axis`, unless it is all of it."""
        if (start, stop, step) == (0, self.get_shape(source)[axis], 1):
            return source
        node = graph_nodes.Slice(inputs=(source,), axis=axis, start=start, stop=stop, step=step)
        return self.add_node(node)

    def add_concat(self, axis: int, *sources: int) -> int:
        """Append the concatenation of `sources` on `axis`."""
        return self.add_node(graph_nodes.Concat(inputs=sources, axis=axis))

    def build_graph(
        self, output: int, image: int = 0
    ) -> tuple[tuple[Node, ...], dict[str, Tensor]]:
        """Return the nodes that `output` depends on, and the state dict of their `GraphNetwork`.

        Nodes that read value 0 read the value `image` instead, except those that compute it.
        """
        prefix = sorted(find_dependencies(self.nodes, [image]) - {0})
        body = sorted(find_dependencies(self.nodes, [output]) - {0})
        new_indices = {0: 0} | {old: new for new, old in enumerate(prefix + body, 1)}
        nodes, weights = [], {}
        for position, index in enumerate(prefix + body):
            node, image_index = self.nodes[index - 1], 0 if index in prefix else image
            inputs = tuple(new_indices[source or image_index] for source in node.inputs)
            nodes.append(node.model_copy(update={"inputs": inputs}))
            for key, array in self._weights[index - 1].items():
                weights[f"layers.{position}.{key}"] = torch.from_numpy(np.array(array, np.float32))
        return tuple(nodes), weights
