import numpy as np
import pytest

from model.engines.eager import EagerEngine
from model.engines.verification import (
    LazilyVerifiedEngine,
    compute_references,
    compute_score_error,
    verify_engine,
)
from model.errors import YolodError


class TransformedEngine(EagerEngine):
    """Applies `transform` to each output, and records the shape of each input."""

    def __init__(self, checkpoint, transform):
        super().__init__(checkpoint)
        self.transform, self.input_shapes = transform, []

    def run(self, images, *, low_latency=False):
        self.input_shapes.append(images[0].shape)
        return self.transform(super().run(images))


@pytest.fixture(scope="module")
def references(resnet18_checkpoint):
    return compute_references(resnet18_checkpoint.with_shapes([(320, 240), (96, 128)]))


@pytest.mark.parametrize(
    "corrupt_output",
    [lambda x: x * np.nan, lambda x: x * 0, lambda x: x[:, ::-1]],
    ids=["nan", "zero", "reversed"],
)
def test_verification_rejects_corrupt_output(resnet18_checkpoint, references, corrupt_output):
    with pytest.raises(YolodError, match="disagrees with the reference at 320x240"):
        verify_engine(TransformedEngine(resnet18_checkpoint, corrupt_output), references)


def test_lazy_verification_runs_once_per_used_shape(resnet18_checkpoint, references):
    engine = TransformedEngine(resnet18_checkpoint, lambda x: x)
    lazy_engine, (pixels, expected) = LazilyVerifiedEngine(engine, references), references[1]
    for _ in range(2):
        np.testing.assert_allclose(lazy_engine.run([pixels])[0], expected, atol=1e-3)
    assert engine.input_shapes == [(128, 96, 3)] * 3


def test_lazy_verification_rejects_every_call_after_failure(resnet18_checkpoint, references):
    engine = TransformedEngine(resnet18_checkpoint, lambda x: x * np.nan)
    lazy_engine = LazilyVerifiedEngine(engine, references)
    for _ in range(2):
        with pytest.raises(YolodError, match="disagrees with the reference at 96x128"):
            lazy_engine.run([references[1].pixels])


@pytest.mark.parametrize(
    ("scores", "expected_error"),
    [
        pytest.param([[0.2, 0], [0.8, 0], [0.1, 0]], 0, id="overlapping candidate wins"),
        pytest.param([[0.3, 0], [0.2, 0], [0.1, 0]], 0.5, id="score drops"),
        pytest.param([[0, 0.8], [0.2, 0], [0.1, 0]], 0.8, id="class changes"),
        pytest.param([[0.8, 0], [0.2, 0], [0.7, 0]], 0.6, id="extra detection"),
    ],
)
def test_score_error_is_symmetric_and_measured_after_nms(scores, expected_error):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 11], [20, 0, 30, 10]]
    first, second = np.hstack([boxes, [[0.8, 0], [0.2, 0], [0.1, 0]]]), np.hstack([boxes, scores])
    assert compute_score_error(first, second) == pytest.approx(expected_error)
    assert compute_score_error(second, first) == pytest.approx(expected_error)
