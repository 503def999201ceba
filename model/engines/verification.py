"""Verification of an engine against the eager float32 reference."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.engines import Engine
from model.errors import YolodError
from model.files import SAMPLE_IMAGE_PATH
from model.processing.boxes import box_iou
from model.processing.preprocessing import preprocess_image
from model.types import Candidates, ImageArray, PostprocessParams

if TYPE_CHECKING:
    from model.checkpoint import Checkpoint

# Well above the error of int8 quantization, and well below that of a faulty kernel.
SCORE_TOLERANCE, BOX_TOLERANCE = 0.25, 0.05
# A candidate may exceed SCORE_TOLERANCE if the scores that NMS keeps are within this tolerance.
POST_NMS_SCORE_TOLERANCE = 0.1
MAX_COMPARED_CANDIDATES = 64  # those with the largest score differences


class Reference(NamedTuple):
    """An input (height, width, 3) and its expected output (candidate_count, 4 + class_count)."""

    pixels: ImageArray
    candidates: NDArray[np.float32]


def compute_references(checkpoint: Checkpoint) -> list[Reference]:
    """Run the sample image through the eager engine at each input shape of `checkpoint`."""
    from model.engines.eager import EagerEngine  # imports torch

    engine, image = EagerEngine(checkpoint), SAMPLE_IMAGE_PATH.read_bytes()
    configs = [checkpoint.with_shapes([shape]).config for shape in checkpoint.config.shapes]
    inputs = [preprocess_image(image, config).pixels for config in configs]
    return [Reference(pixels, engine.run([pixels])[0]) for pixels in inputs]


def verify_engine(engine: Engine, references: Sequence[Reference], batch_size: int = 1) -> None:
    """Run `engine` on `batch_size` copies of the input of each of `references`.

    Raises:
        YolodError: An output is not finite, or differs from the reference beyond the tolerances.
    """
    for pixels, expected in references:
        height, width, _ = pixels.shape
        actual = engine.run([pixels] * batch_size)[-1]
        error = np.abs(actual - expected)
        score_error = error[:, 4:].max()
        # Use the median, because the box of a background cell is arbitrary and may be very large.
        box_error = np.median(error[:, :4]) / max(width, height)
        scores_match = (
            score_error <= SCORE_TOLERANCE
            or compute_score_error(actual, expected) <= POST_NMS_SCORE_TOLERANCE
        )
        if not (scores_match and box_error <= BOX_TOLERANCE):  # NaN fails too
            raise YolodError(
                f"the {engine.name} engine in {engine.precision} disagrees with the reference at "
                f"{width}x{height}: scores by {score_error:.2f}, boxes by {box_error:.1%}; "
                "try --precision float32"
            )


class LazilyVerifiedEngine:
    """Wraps `engine`, and verifies each input shape against `references` before its first use."""

    def __init__(self, engine: Engine, references: Sequence[Reference]) -> None:
        self.name, self.device, self.precision = engine.name, engine.device, engine.precision
        self.slot_count, self.max_batch = engine.slot_count, engine.max_batch
        self._engine = engine
        self._unverified = {reference.pixels.shape: reference for reference in references}
        self._lock = threading.Lock()

    def run(self, images: Sequence[ImageArray], *, low_latency: bool = False) -> Candidates:
        """See `Engine.run`. Raises YolodError on each call with a shape that fails verification."""
        shape = images[0].shape
        if shape in self._unverified:
            with self._lock:
                if shape in self._unverified:
                    verify_engine(self._engine, [self._unverified[shape]])
                    del self._unverified[shape]
        return self._engine.run(images, low_latency=low_latency)


def compute_score_error(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """Compute the score difference that would remain after NMS.

    Several cells detect one object and NMS keeps the best, so it is irrelevant which of them has
    the top score. Both arguments are shaped (candidate_count, 4 + class_count).

    Returns:
        The largest margin by which a candidate of either array outscores all overlapping
        candidates of the other, or NaN if any value is not finite.
    """
    margins = []
    for first, second in (actual, expected), (expected, actual):
        rows = (second - first)[:, 4:].min(1).argsort()[:MAX_COMPARED_CANDIDATES]
        with np.errstate(invalid="ignore"):  # the IoU of two empty boxes is NaN
            overlaps = box_iou(first[rows, :4], second[:, :4]) > PostprocessParams().iou
        overlaps[np.arange(len(rows)), rows] = True
        margins.append(first[rows, 4:] - [second[mask, 4:].max(0) for mask in overlaps])
    return float(np.max(margins)) if np.isfinite(actual + expected).all() else np.nan
