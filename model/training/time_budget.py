"""The part of `--minutes` that is reserved for the work after the last training step."""

import time
from collections.abc import Sequence
from pathlib import Path

from model import networks
from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.engines.eager import EagerEngine
from model.engines.quantization import count_calibration_inputs
from model.processing.preprocessing import preprocess_image

ENGINE_BUILD_SECONDS = 20  # to convert, compile and verify the int8 engine, and write the files
MAX_CALIBRATION_FRACTION = 0.15  # of the budget
MIN_CALIBRATION_IMAGES = 8
TIMED_IMAGE_COUNT = 5


def measure_seconds_per_image(config: ModelConfig, image_path: Path) -> float:
    """Time the preprocessing of `image_path` and a float32 CPU pass of the network of `config`."""
    engine = EagerEngine(Checkpoint(config, networks.build_network(config).state_dict(), {}))
    image = image_path.read_bytes()
    engine.run([preprocess_image(image, config).pixels])  # warm-up
    start_time = time.monotonic()
    for _ in range(TIMED_IMAGE_COUNT):
        engine.run([preprocess_image(image, config).pixels])
    return (time.monotonic() - start_time) / TIMED_IMAGE_COUNT


def limit_calibration_images(
    image_paths: Sequence[Path], config: ModelConfig, seconds_per_image: float, minutes: float
) -> Sequence[Path]:
    """Subsample `image_paths` until calibration fits its fraction of `minutes`, if possible."""
    max_input_count = MAX_CALIBRATION_FRACTION * minutes * 60 / seconds_per_image
    while (
        count_calibration_inputs(len(image_paths), config) > max_input_count
        and len(image_paths) >= 2 * MIN_CALIBRATION_IMAGES
    ):
        image_paths = image_paths[::2]
    return image_paths
