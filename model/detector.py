"""A model with its engine: from network inputs to the candidates above a score threshold."""

from collections.abc import Sequence

import numpy as np

from model.config import ModelConfig
from model.engines import Engine
from model.errors import InferenceError, YolodError
from model.processing.postprocessing import adapt_params, postprocess_candidates
from model.processing.preprocessing import EncodedJpeg, preprocess_image
from model.types import Candidates, Detections, ImageArray, PostprocessParams


class Detector:
    """Runs `engine` on pixels, and applies the score threshold on the CPU."""

    decoder = "cpu"  # "gpu" in a subclass whose `infer` accepts `EncodedJpeg`

    def __init__(self, config: ModelConfig, sha256: str, engine: Engine) -> None:
        self.config, self.sha256, self.engine = config, sha256, engine

    def infer(
        self,
        images: Sequence[ImageArray | EncodedJpeg],
        thresholds: Sequence[float],
        *,
        low_latency: bool = False,
    ) -> list[Candidates | YolodError]:
        """Run one batch. Up to `engine.slot_count` threads may call this at once.

        Args:
            images: At most `engine.max_batch` inputs of one input shape. They are not accessed
                after the call returns.
            thresholds: For each image, the class score that a candidate must reach.
            low_latency: As for `Engine.run`.

        Returns:
            For each image, its (candidate_count, 4 + class_count) candidates that reach the
            threshold, in the network's order; or an `InferenceError` if the output is not finite;
            or a `GpuDecodeError`.
        """
        pixels = [image for image in images if isinstance(image, np.ndarray)]
        outputs = self.engine.run(pixels, low_latency=low_latency)
        return [
            candidates[candidates[:, 4:].max(1) >= threshold]
            if np.isfinite(candidates).all()
            else self._build_non_finite_error()
            for candidates, threshold in zip(outputs, thresholds, strict=True)
        ]

    def detect(self, image: bytes | ImageArray, params: PostprocessParams) -> Detections:
        """Detect the objects in one encoded or RGB (height, width, 3) `image`, on this thread.

        Raises:
            ImageError: The file is corrupt, unsupported or too large.
            InferenceError: The network's output is not finite.
        """
        preprocessed = preprocess_image(image, self.config)
        (candidates,) = self.infer([preprocessed.pixels], [params.confidence])
        if isinstance(candidates, YolodError):
            raise candidates
        params = adapt_params(params, self.config)
        return postprocess_candidates(candidates, preprocessed.geometry, params)

    def is_engine_healthy(self) -> bool:
        """Check that the engine still runs. A sticky CUDA error fails every subsequent call."""
        width, height = self.config.shapes[0]
        try:
            self.engine.run([np.zeros((height, width, 3), np.uint8)])
        except Exception:
            return False
        return True

    def _build_non_finite_error(self) -> InferenceError:
        return InferenceError(f"the network produced non-finite values in {self.engine.precision}")
