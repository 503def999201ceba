import pytest
import torch

from model.darknet_layers import resize_output_layers
from model.networks.blocks import ConvBlock
from model.networks.darknet import Darknet
from model.networks.darknet_configs import DARKNET_NETWORKS


def build_meta_network(name, class_count):
    build_layers, side = DARKNET_NETWORKS[name]
    with torch.device("meta"):
        return Darknet(resize_output_layers(tuple(build_layers()), class_count), (side, side))


def test_yolov1_matches_architecture_in_paper():
    network = build_meta_network("yolov1", 20)
    convolutions = [module for module in network.modules() if type(module) is ConvBlock]
    assert len(convolutions) == 24
    assert {type(block.activation) for block in convolutions} == {torch.nn.LeakyReLU}
    # The channels of the last feature map of each height, as in figure 3 of the paper.
    channels_by_height = {height: channels for channels, height, _ in network.shapes[:-4]}
    assert channels_by_height == {448: 3, 224: 64, 112: 192, 56: 512, 28: 1024, 14: 1024, 7: 1024}
    assert [channels for channels, _, _ in network.shapes[-4:-1]] == [4096, 4096, 7 * 7 * 30]
    assert build_meta_network("yolov1", 80).shapes[-1] == (7 * 7 * 90, 1, 1)


@pytest.mark.parametrize(
    ("name", "class_count", "output_shapes", "million_parameters"),
    [
        ("yolov2", 20, [(125, 13, 13)], 50.7),
        ("yolov2-tiny", 20, [(125, 13, 13)], 15.9),
        ("yolov3", 80, [(255, 13, 13), (255, 26, 26), (255, 52, 52)], 61.9),
    ],
)
def test_anchor_network_has_published_output_shapes_and_parameter_count(
    name, class_count, output_shapes, million_parameters
):
    network = build_meta_network(name, class_count)
    outputs = network(torch.zeros(2, 3, 416, 416, device="meta"))
    assert [output.shape[1:] for output in outputs] == output_shapes
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert round(parameter_count / 1e6, 1) == million_parameters
