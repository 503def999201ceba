import pytest
import torch

from model.checkpoint import Checkpoint
from model.training.initialization import adapt_config, initialize_weights
from tests.support import darknet_files


@pytest.mark.parametrize("parent_name", ["resnet18", "v1", "v3"])
def test_initialize_weights_transfers_boxes_and_same_named_classes(
    resnet18_checkpoint, tmp_path, parent_name
):
    parent = resnet18_checkpoint
    if parent_name != "resnet18":
        parent = darknet_files.load_darknet(darknet_files.write(tmp_path, parent_name))
    config = adapt_config("child", parent.config, (*parent.config.classes[::-1], "new"), None)
    child = Checkpoint(config, initialize_weights(config, parent, []), {})
    x = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    expected, actual = (
        network.decode(network(x))[0] for network in (parent.build_network(), child.build_network())
    )
    torch.testing.assert_close(actual[:, :4], expected[:, :4], atol=0.01, rtol=1e-4)
    normalized_scores = [
        scores / (scores.sum(1, True) + 1e-30)
        for scores in (actual[:, 4:-1].flip(1), expected[:, 4:])
    ]
    torch.testing.assert_close(*normalized_scores, atol=1e-3, rtol=0)
