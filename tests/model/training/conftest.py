from dataclasses import replace

import pytest

from model import checkpoint
from tests.support.images import LABELED_IMAGES, write_voc
from tests.support.training import use_single_thread


@pytest.fixture(autouse=True, scope="module")
def single_thread():
    with use_single_thread():
        yield


@pytest.fixture(scope="session")
def split_path(tmp_path_factory):
    return write_voc(tmp_path_factory.mktemp("voc"), LABELED_IMAGES)


@pytest.fixture(scope="session")
def small_model_path(resnet18_checkpoint, tmp_path_factory):
    """The bundled ResNet-18, uncalibrated and with a 96x80 input, which is cheap to train."""
    model = replace(resnet18_checkpoint.with_shapes([(96, 80)]), activation_ranges={})
    path = tmp_path_factory.mktemp("models") / "small"
    checkpoint.save(model, path)
    return str(path)
