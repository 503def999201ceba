import pytest
import torch

from model import darknet_layers
from model.engines.cuda import CudaEngine
from model.engines.eager import EagerEngine
from model.engines.factory import create_engine
from model.errors import LayerError
from model.networks.darknet import Darknet
from tests.support import darknet_files
from tests.support.darknet_files import load_darknet
from tests.support.engines import FakeGraphStream, assert_candidates_close


@pytest.mark.parametrize("name", darknet_files.NETWORKS)
def test_darknet_network_gives_same_candidates_on_every_engine(tmp_path, name):
    model = load_darknet(darknet_files.write(tmp_path, name))
    image = darknet_files.make_input_image()
    images = [image, image[::-1].copy()]
    expected = EagerEngine(model).run(images)
    cpu_engine = create_engine(model, "cpu", core_count=1, max_batch=2)
    assert cpu_engine.precision == "float32"
    for engine in (cpu_engine, CudaEngine(model, "cpu", "float32", 2, FakeGraphStream)):
        assert_candidates_close(engine.run(images), expected, scores=1e-4, pixels=0.01)


def test_grouped_route_selects_group_of_each_input():
    """This is Darknet's rule. OpenCV 4 fails on a grouped route with several inputs."""
    layers = [
        darknet_layers.Convolutional(filters=4),
        darknet_layers.Convolutional(filters=2),
        darknet_layers.Route(layers=(0, 1), groups=2, group_id=1),
        darknet_layers.Convolutional(filters=6),
        darknet_layers.Yolo(classes=1, anchors=(4, 4)),
    ]
    network = Darknet(layers, (1, 1))
    inputs = torch.arange(6.0).view(1, 6, 1, 1).split([4, 2], 1)
    assert network.layers[2](*inputs).flatten().tolist() == [2, 3, 5]
    assert network.layers[3].conv.in_channels == 3


def test_ungrouped_route_serializes_without_group_fields():
    """The model hash covers this JSON, so additional fields would change existing hashes."""
    assert darknet_layers.Route(layers=(-1,)).model_dump_json() == '{"kind":"route","layers":[-1]}'


@pytest.mark.parametrize(
    ("layer", "expected_message"),
    [
        (darknet_layers.Convolutional(size=9), r"size=9 exceeds the input shape \(4, 8, 8\)"),
        (darknet_layers.Local(size=9), "size=9 exceeds"),
        (darknet_layers.Local(size=5, pad=True), "pad=1 requires size=3, got size=5"),
        (darknet_layers.Maxpool(size=2, padding=3), "padding up to 2, got 3"),
        (darknet_layers.Reorg(stride=3), r"divisible by \(9, 3, 3\), got \(4, 8, 8\)"),
        (darknet_layers.Route(layers=(-2,)), "layer index -2 is not one of the 1 previous"),
        (darknet_layers.Route(layers=(1,)), "layer index 1 is not one of the 1 previous"),
        (darknet_layers.Route(layers=(0,), groups=3), r"groups=3 must divide .*, got \[4\]"),
        (darknet_layers.Route(layers=(0,), groups=2, group_id=2), "less than groups=2, got 2"),
        (darknet_layers.Dropout(), r"no \[detection\], \[region\] or \[yolo\] layer"),
    ],
)
def test_darknet_network_rejects_invalid_layer_with_its_index(layer, expected_message):
    with pytest.raises(LayerError, match=expected_message) as raised:
        Darknet([darknet_layers.Convolutional(filters=4), layer], (8, 8))
    assert raised.value.index == 1
