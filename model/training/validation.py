"""The accuracy of a model during and after training, and the summary that ends a run."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from model.checkpoint import Checkpoint
from model.datasets.samples import Sample
from model.detector import Detector
from model.engines.eager import EagerEngine
from model.evaluation.voc_metrics import (
    compute_threshold_metrics,
    evaluate_classes,
    get_evaluation_params,
)
from model.types import PostprocessParams

MIN_USABLE_MAP, MIN_USABLE_RECALL = 20, 10  # percent
DEFAULT_CONFIDENCE = PostprocessParams().confidence


class Accuracy(NamedTuple):
    mean_ap: float  # all-point, at IoU 0.5, in percent
    recall: float  # at DEFAULT_CONFIDENCE, in percent


def evaluate_accuracy(model: Checkpoint, samples: Sequence[Sample], device: str) -> Accuracy:
    """Evaluate `model` in float32 on `device`. `samples` must have an evaluated object."""
    detector = Detector(model.config, model.compute_sha256(), EagerEngine(model, device))
    params = get_evaluation_params()
    detections = [detector.detect(sample.image_path.read_bytes(), params) for sample in samples]
    results = list(evaluate_classes(samples, detections, model.config.classes).values())
    recall = compute_threshold_metrics(results, DEFAULT_CONFIDENCE)["recall"]
    return Accuracy(fmean(result.ap_all_points for result in results), 100 * recall)


def format_summary(accuracy: Accuracy | None, model_path: Path, *, is_validated: bool) -> str:
    """Return the last line of the run that wrote `model_path`.

    `accuracy` is from validation images if `is_validated`, and otherwise from training images, or
    None if those have no evaluated object.
    """
    prefix = "Validation" if is_validated else "Not validated (set --val); on training images,"
    serve_hint = f"Serve it with: yolod serve --model {model_path}"
    if accuracy is None:
        return f"Done. Not validated (set --val). {serve_hint}"
    metrics = (
        f"{prefix} mAP {accuracy.mean_ap:.1f}, "
        f"recall {accuracy.recall:.1f}% at confidence {DEFAULT_CONFIDENCE}"
    )
    if accuracy.mean_ap < MIN_USABLE_MAP or accuracy.recall < MIN_USABLE_RECALL:
        return (
            f"The model {model_path} is unusable. {metrics}. "
            "Check the labels, add images, or raise --epochs or --minutes."
        )
    return f"Done. {metrics}. {serve_hint}"
