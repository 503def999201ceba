import pytest
import torch

from model.networks.yolov1 import VARIANTS, YoloV1


@pytest.mark.parametrize(
    ("name", "stride", "million_parameters", "grid_shape"),
    [
        ("resnet18", 32, 14.9, (3, 3)),
        ("resnet18", 16, 12.9, (5, 6)),
        ("resnet50", 16, 32.3, (5, 6)),
    ],
)
def test_variant_has_the_documented_size_and_grid(name, stride, million_parameters, grid_shape):
    network = YoloV1(VARIANTS[f"yolov1-{name}"], 20, stride).eval()
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == million_parameters
    assert [raw.shape for raw in network(torch.zeros(1, 3, 80, 96))] == [(1, 25, *grid_shape)]
