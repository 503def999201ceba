"""Int8 calibration that is kept only if it preserves the model's accuracy."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from model.checkpoint import Checkpoint
from model.cpu import get_available_cpu_count
from model.detector import Detector
from model.engines.eager import EagerEngine
from model.engines.factory import create_engine
from model.engines.quantization import calibrate_model
from model.errors import YolodError, add_path_to_errors
from model.evaluation.map_estimate import count_expected_objects, estimate_map_loss
from model.types import Detections, PostprocessParams

MAX_MAP_LOSS = 1.0
MAX_COMPARED_IMAGES = 128
MIN_OBJECT_COUNT = 30  # with fewer, the estimate is too noisy
COMPARISON_PARAMS = PostprocessParams(confidence=0.003, max_detections=300)


def calibrate_if_accurate(
    checkpoint: Checkpoint, image_paths: Sequence[Path]
) -> tuple[Checkpoint, str]:
    """Calibrate `checkpoint` on `image_paths`, unless int8 would lose more than `MAX_MAP_LOSS`.

    Returns:
        The calibrated or the unchanged checkpoint, and a message that tells the user which.

    Raises:
        YolodError: An image cannot be read.
    """
    paths = random.Random(1).sample(image_paths, min(len(image_paths), MAX_COMPARED_IMAGES))
    reference = _detect_all(Detector(checkpoint.config, "", EagerEngine(checkpoint)), paths)
    if (object_count := count_expected_objects(reference)) < MIN_OBJECT_COUNT:
        return checkpoint, (
            f"Checking int8 needs {MIN_OBJECT_COUNT} objects, but the model finds about "
            f"{math.floor(object_count)} in {len(paths)} images, so a CPU will use float32"
        )
    calibrated = calibrate_model(checkpoint, image_paths)
    try:
        engine = create_engine(calibrated, "cpu", core_count=get_available_cpu_count())
    except YolodError:
        return checkpoint, "The int8 engine fails verification, so a CPU will use float32"
    loss = estimate_map_loss(reference, _detect_all(Detector(checkpoint.config, "", engine), paths))
    if loss > MAX_MAP_LOSS:
        return checkpoint, (
            f"Int8 would lose about {loss:.1f} mAP (the limit is {MAX_MAP_LOSS:g}), "
            "so a CPU will use float32"
        )
    return calibrated, f"Calibrated for int8, which loses about {max(loss, 0):.1f} mAP"


def _detect_all(detector: Detector, image_paths: Sequence[Path]) -> list[Detections]:
    detections = []
    description = f"Detecting in {detector.engine.precision}"
    for image_path in tqdm(image_paths, description, unit="image", disable=None):
        with add_path_to_errors(image_path):
            detections.append(detector.detect(image_path.read_bytes(), COMPARISON_PARAMS))
    return detections
