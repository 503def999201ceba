"""A network that interprets an imported computation graph."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from model import graph_nodes
from model.errors import YolodError
from model.graph_nodes import MAX_ELEMENT_COUNT, Node
from model.networks.base import Network
from model.networks.graph_modules import GraphConv, ValueInfo, build_node_module, infer_output
from model.types import Size


class GraphNetwork(Network):
    """Runs `nodes` on inputs of `size` (width, height), in batches of any size.

    `forward` runs the convolutions and all that they depend on. `decode` runs the other nodes,
    which decode the boxes, in float32.

    Raises:
        YolodError: A node is invalid, or the output is not candidates for `class_count` classes.
    """

    fixed_size = True

    def __init__(self, nodes: Sequence[Node], size: Size, class_count: int) -> None:
        super().__init__()
        _validate_graph(nodes, size, class_count)
        self.nodes, self.box_decoders, self.stages = nodes, {}, ()
        self.layers = nn.ModuleList(map(build_node_module, nodes))
        body = find_body(nodes)
        self._body_indices = sorted(body - {0})
        self._decoder_indices = [i for i in range(1, len(nodes) + 1) if i not in body]
        decoder_inputs = {i for index in self._decoder_indices for i in nodes[index - 1].inputs}
        self._output_indices = sorted(decoder_inputs & body)
        # The decoder runs last, so a value that it reads outlives the body.
        self._last_consumers = {
            source: index
            for index in self._body_indices + self._decoder_indices
            for source in nodes[index - 1].inputs
        }
        for index, layer in enumerate(self.layers, 1):
            if isinstance(layer, GraphConv):
                layer.skip_quantization = index in self._output_indices

    def forward(self, x: Tensor) -> list[Tensor]:
        values = self._run_nodes(self._body_indices, {0: x}, x.dtype)
        return [values[index] for index in self._output_indices]

    def decode(self, outputs: Sequence[Tensor]) -> Tensor:
        """See `Network.decode`."""
        values = {i: raw.float() for i, raw in zip(self._output_indices, outputs, strict=True)}
        return self._run_nodes(self._decoder_indices, values, torch.float32)[len(self.nodes)]

    def _run_nodes(
        self, indices: Sequence[int], values: dict[int, Tensor], dtype: torch.dtype
    ) -> dict[int, Tensor]:
        """Add the values at `indices` to `values`, and remove each after its last use."""
        for index in indices:
            sources = self.nodes[index - 1].inputs
            output = self.layers[index - 1](*(values[source] for source in sources))
            values[index] = output if sources else output.to(dtype)
            for source in set(sources):
                if self._last_consumers[source] == index:
                    del values[source]
        return values


def find_dependencies(nodes: Sequence[Node], indices: Iterable[int]) -> set[int]:
    """Return the value `indices` of `nodes`, with those of all values that they depend on."""
    dependencies = set(indices)
    for index in range(len(nodes), 0, -1):
        if index in dependencies:
            dependencies.update(nodes[index - 1].inputs)
    return dependencies


def find_body(nodes: Sequence[Node]) -> set[int]:
    """Return the value indices of the image, the convolutions, and all that they depend on."""
    conv_indices = [i for i, node in enumerate(nodes, 1) if isinstance(node, graph_nodes.Conv)]
    return find_dependencies(nodes, [0, *conv_indices])


def _validate_graph(nodes: Sequence[Node], size: Size, class_count: int) -> None:
    values, weight_count = [ValueInfo((1, 3, size[1], size[0]))], 0
    for index, node in enumerate(nodes, 1):
        try:
            values.append(infer_output(node, values))
        except ValueError as error:
            raise YolodError(f"graph node {index} ({node.kind}): {error}") from error
        if isinstance(node, graph_nodes.Constant):
            weight_count += math.prod(node.shape)
        elif isinstance(node, graph_nodes.Conv):
            filter_size = node.in_channels // node.groups * math.prod(node.kernel_size)
            weight_count += node.out_channels * filter_size
    if weight_count > MAX_ELEMENT_COUNT:
        raise YolodError(f"the graph has {weight_count} weights; the limit is {MAX_ELEMENT_COUNT}")
    shape, is_constant = values[-1]
    if is_constant or len(shape) != 3 or (shape[0], shape[2]) != (1, 4 + class_count):
        raise YolodError(
            f"the graph must compute candidates of shape (1, n, {4 + class_count}), got {shape}"
        )
