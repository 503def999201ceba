"""The engine's side of the boundary: one loaded model, its batcher and its health."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from model.cpu import COMPUTE_NICENESS
from model.detector import Detector
from model.engines.factory import load_detector
from model.errors import InferenceError
from model.processing.preprocessing import EncodedJpeg
from service import metrics
from service.inference.batcher import DynamicBatcher
from service.inference.messages import (
    EngineDeadError,
    EngineInfo,
    InferenceRequest,
    InferenceResult,
)
from service.settings import EngineSettings, ModelSource

# Takes the settings, a bundled name or path, the resolved device and the core count.
DetectorLoader = Callable[[EngineSettings, str, str, int], Detector]

logger = logging.getLogger("yolod")


def load_configured_detector(
    settings: EngineSettings, model: str, device: str, core_count: int, *, warm_up: bool = True
) -> Detector:
    """Load `model` on the engine that `settings` select. This is the default `DetectorLoader`."""
    return load_detector(
        model,
        device,
        core_count=core_count,
        eager=settings.engine == "eager",
        precision=settings.precision,
        max_batch=settings.max_batch,
        warm_up=warm_up,
        decoder=settings.decoder,
    )


class EngineCore:
    """Runs inference requests on `detector` in batches, each within `batch_timeout` seconds."""

    def __init__(
        self, detector: Detector, source: ModelSource, batch_timeout: float | None = None
    ) -> None:
        self._detector, engine = detector, detector.engine
        self.info = EngineInfo(
            source.name or detector.config.name,
            Path(source.location).stem,
            detector.config,
            detector.sha256,
            engine.device,
            engine.name,
            engine.precision,
            engine.max_batch,
            engine.slot_count,
            detector.decoder,
        )
        self._batch_size = metrics.batch_size.labels(engine.device, self.info.name)
        self._busy_seconds = metrics.engine_busy_seconds.labels(engine.device, self.info.name)
        self._batcher = DynamicBatcher(
            self._run_batch,
            slot_count=engine.slot_count,
            max_batch=engine.max_batch,
            batch_timeout=batch_timeout,
            niceness=COMPUTE_NICENESS
            if engine.device == "cpu"
            else 0,  # a GPU must not wait for work
        )

    @property
    def fatal_error(self) -> EngineDeadError | None:
        """The error that has stopped the engine permanently, if any."""
        return self._batcher.fatal_error

    def submit(self, request: InferenceRequest) -> asyncio.Future[InferenceResult]:
        """Queue `request`. It can fail with an error of `Detector.infer`, or `EngineDeadError`."""
        image = request.image
        shape = image.geometry.input_shape if isinstance(image, EncodedJpeg) else image.shape[1::-1]
        return self._batcher.submit(request, key=shape)

    def cancel(self, future: asyncio.Future[InferenceResult]) -> None:
        """Cancel a future from `submit`, unless its request is already running."""
        self._batcher.cancel(future)

    def _run_batch(self, requests: list[InferenceRequest]) -> list[InferenceResult | Exception]:
        start_time = perf_counter()
        low_latency = requests[0].low_latency and self._batcher.pending_count == 1
        try:
            outputs = self._detector.infer(
                [request.image for request in requests],
                [request.confidence for request in requests],
                low_latency=low_latency,
            )
        except Exception as error:
            logger.exception("the engine failed on a batch")
            cause = str(error).partition("\n")[0]
            if self._detector.is_engine_healthy():
                raise InferenceError(f"the engine failed on this batch: {cause}") from error
            raise EngineDeadError(f"the engine has stopped working: {cause}") from error
        duration = perf_counter() - start_time
        self._batch_size.observe(len(requests))
        self._busy_seconds.inc(duration / self.info.slot_count)
        return [
            output if isinstance(output, Exception) else InferenceResult(output, duration)
            for output in outputs
        ]
