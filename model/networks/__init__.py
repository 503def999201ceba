"""Network architectures and their box decoders."""

from model.config import ModelConfig
from model.errors import YolodError
from model.networks.base import Network
from model.networks.darknet import Darknet
from model.networks.graph import GraphNetwork
from model.networks.yolov1 import VARIANTS, YoloV1

DEFAULT_NETWORK = "yolov1-resnet18"


def build_network(config: ModelConfig) -> Network:
    """Build the network that `config` describes, with random weights.

    Raises:
        YolodError: `config.network` is unknown, or `config.layers` or `config.graph` is invalid.
    """
    if config.graph:
        if len(config.shapes) != 1:
            raise YolodError(f"a graph must have 1 input shape, got {len(config.shapes)}")
        return GraphNetwork(config.graph, config.shapes[0], len(config.classes))
    if config.layers:
        return Darknet(config.layers, config.shapes[0])
    if config.network not in VARIANTS:
        raise YolodError(f"the model uses the unknown network {config.network!r}; upgrade yolod")
    return YoloV1(VARIANTS[config.network], len(config.classes), config.cell, config.inner)
