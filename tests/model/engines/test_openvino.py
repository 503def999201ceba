from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from model.engines.eager import EagerEngine
from model.engines.openvino import MAX_REPLICA_BYTES, OpenVinoEngine
from model.engines.openvino_conversion import convert_checkpoint
from tests.support.engines import assert_candidates_close, make_distinct_images

SHAPES = [(320, 240), (240, 320)]


@pytest.fixture(scope="module")
def checkpoint(resnet18_checkpoint):
    return resnet18_checkpoint.with_shapes(SHAPES)


@pytest.fixture(scope="module")
def get_converted_model(checkpoint):
    return cache(lambda precision: convert_checkpoint(checkpoint, precision))


@pytest.fixture(scope="module", params=[MAX_REPLICA_BYTES, 0], ids=["static", "dynamic"])
def get_engine(request, get_converted_model):
    return cache(
        lambda precision: OpenVinoEngine(
            get_converted_model(precision), 2, max_batch=2, max_replica_bytes=request.param
        )
    )


@pytest.mark.parametrize(
    ("precision", "scores", "pixels"), [("int8", 0.1, 3), ("float32", 1e-3, 0.01)]
)
def test_engine_matches_reference_in_batches_and_concurrently(
    checkpoint, get_engine, precision, scores, pixels
):
    engine = get_engine(precision)
    assert (engine.name, engine.precision) == ("openvino", precision)
    images = make_distinct_images(checkpoint, SHAPES[1], 2)
    # The first calls also race to compile the shape. After a cancellation, two may be low-latency.
    with ThreadPoolExecutor(engine.slot_count) as executor:
        results = list(
            executor.map(
                lambda low_latency: engine.run(images[1:], low_latency=low_latency),
                [True, True, False] * 4,
            )
        )
    batch_result, expected = engine.run(images), EagerEngine(checkpoint).run(images)
    assert_candidates_close(batch_result, expected, scores=scores, pixels=pixels)
    assert all(np.array_equal(batch_result[1:], result) for result in results)


def test_low_latency_results_are_bit_identical(checkpoint, get_engine):
    """Graphs that round differently diverge on only 1% to 10% of images."""
    engine = get_engine("int8")
    for shape in SHAPES:
        for image in make_distinct_images(checkpoint, shape, 60):
            assert np.array_equal(engine.run([image], low_latency=True), engine.run([image]))
