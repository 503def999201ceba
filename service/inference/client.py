"""The one interface through which routes and commands get detections."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from model.errors import GpuDecodeError, OptionError
from model.processing import drawing
from model.processing.jpeg_header import probe_baseline_jpeg
from model.processing.postprocessing import adapt_params, postprocess_candidates
from model.processing.preprocessing import ImageGeometry, preprocess_image
from model.processing.tiling import count_tiles, merge_tile_candidates, preprocess_tiles
from model.types import Candidates, Detections, ImageArray, PostprocessParams, Size
from service.inference.executor import DecodeExecutor
from service.inference.messages import (
    EngineDeadError,
    EngineInfo,
    InferenceRequest,
    InferenceResult,
)
from service.settings import DetectionOptions

# NMS over more scores than this would block the event loop for longer than a thread switch takes.
MAX_INLINE_SCORES = 4096


@dataclass(frozen=True, slots=True)
class DetectionResult:
    """The detections in one image."""

    image_size: Size  # after EXIF orientation
    detections: Detections
    stage_durations: dict[str, float]  # seconds


class EngineClient(ABC):
    """Decodes images and applies NMS in this process. Subclasses transport requests to an engine.

    Args:
        info: The engine's model and configuration.
        executor: Runs decoding and other CPU-bound work, for routes and commands too.
    """

    def __init__(self, info: EngineInfo, executor: DecodeExecutor) -> None:
        self.info, self.executor = info, executor
        self._in_flight_count = 0
        self._saturating_count = 2 * (executor.core_count + info.slot_count * info.max_batch)
        # All tiled images together get one running and one queued batch for each slot. That keeps
        # the engine busy, and a plain request waits for no more than these.
        max_tiles_in_flight = 2 * info.slot_count * info.max_batch
        self._tile_semaphore = asyncio.Semaphore(max_tiles_in_flight)
        # Bounds the memory of tiles that are decoded but not submitted.
        self._tiled_image_semaphore = asyncio.Semaphore(
            max(executor.core_count + 2, max_tiles_in_flight // count_tiles(2))
        )

    @property
    @abstractmethod
    def fatal_error(self) -> EngineDeadError | None:
        """The error after which this client can never reach an engine again, if any."""

    @property
    def is_ready(self) -> bool:
        """Whether an engine can take requests now."""
        return self.fatal_error is None

    @abstractmethod
    async def _infer(self, request: InferenceRequest) -> InferenceResult:
        """Run `request` on the engine. On cancellation, drop it if it is still queued."""

    def build_postprocess_params(self, options: DetectionOptions) -> PostprocessParams:
        """Resolve the class names in `options`. Raises `OptionError` for an unknown one."""
        classes = self.info.config.classes
        if unknown_names := [name for name in options.classes if name not in classes]:
            raise OptionError(
                f"classes: {unknown_names[0][:80]!r} is not one of {', '.join(classes)}"
            )
        class_ids = tuple(map(classes.index, options.classes)) or None
        return PostprocessParams(
            options.confidence,
            options.iou,
            class_ids,
            options.max_detections,
            options.tiles,
            options.roi,
        )

    async def detect(self, image: bytes | ImageArray, params: PostprocessParams) -> DetectionResult:
        """Detect the objects in an encoded `image`, or in RGB pixels of shape (height, width, 3).

        Raises:
            ImageError: If `image` cannot be decoded, or `params.roi` is outside it.
            InferenceError: If the engine failed on this image or its batch.
            EngineDeadError: If no engine is running.
        """
        start_time = perf_counter()
        params = adapt_params(params, self.info.config)
        self._in_flight_count += 1
        try:
            if params.tiles > 1 or params.roi:
                return await self._detect_tiles(image, params)
            geometry, result, submit_time = await self._decode_and_infer(image, params.confidence)
        finally:
            self._in_flight_count -= 1
        result_time = perf_counter()
        postprocess = partial(postprocess_candidates, result.candidates, geometry, params)
        is_small = result.candidates.size <= MAX_INLINE_SCORES
        detections = postprocess() if is_small else await self.executor.run(postprocess)
        stage_durations = {
            "decode": submit_time - start_time,
            "queue": result_time - submit_time - result.inference_seconds,
            "inference": result.inference_seconds,
            "nms": perf_counter() - result_time,
        }
        return DetectionResult(geometry.original_size, detections, stage_durations)

    async def _decode_and_infer(
        self, image: bytes | ImageArray, confidence: float
    ) -> tuple[ImageGeometry, InferenceResult, float]:
        """Return the geometry of `image`, the engine's result, and the time of its submission."""
        config, low_latency = self.info.config, self._in_flight_count == 1
        if (
            self.info.decoder == "gpu"
            and isinstance(image, bytes)
            and (jpeg := probe_baseline_jpeg(image, config))
        ):
            submit_time = perf_counter()
            with suppress(GpuDecodeError):  # the CPU's decoder then gives the result or the error
                result = await self._infer(InferenceRequest(jpeg, confidence, low_latency))
                return jpeg.geometry, result, submit_time
        preprocessed = await self.executor.decode(partial(preprocess_image, image, config), image)
        request = InferenceRequest(preprocessed.pixels, confidence, self._in_flight_count == 1)
        submit_time = perf_counter()
        return preprocessed.geometry, await self._infer(request), submit_time

    async def _detect_tiles(
        self, image: bytes | ImageArray, params: PostprocessParams
    ) -> DetectionResult:
        """Decode `image` on the CPU, run its tiles on the engine, and merge their candidates."""
        preprocess = partial(preprocess_tiles, image, self.info.config, params.tiles, params.roi)
        start_time = perf_counter()
        async with self._tiled_image_semaphore if params.tiles > 1 else nullcontext():
            decode_time = perf_counter()
            tiles, layout = await self.executor.decode(preprocess, image)
            submit_time = perf_counter()
            candidates, inference_time = await self._infer_tiles(tiles, params.confidence)
            result_time = perf_counter()
        merge = partial(merge_tile_candidates, candidates, layout, params)
        is_small = sum(rows.size for rows in candidates) <= MAX_INLINE_SCORES
        detections = merge() if is_small else await self.executor.run(merge)
        stage_durations = {
            "decode": submit_time - decode_time,
            "queue": (decode_time - start_time) + (inference_time - submit_time),
            "inference": result_time - inference_time,
            "nms": perf_counter() - result_time,
        }
        return DetectionResult(layout.image_size, detections, stage_durations)

    async def _infer_tiles(
        self, tiles: list[ImageArray], confidence: float
    ) -> tuple[list[Candidates], float]:
        """Return the candidates of each of `tiles`, and the time when the first batch started."""
        is_single = len(tiles) == 1  # a region with no grid is scheduled as a plain request
        low_latency, batch_start_times = is_single and self._in_flight_count == 1, []

        async def infer_tile(tile: ImageArray) -> Candidates:
            async with nullcontext() if is_single else self._tile_semaphore:
                result = await self._infer(InferenceRequest(tile, confidence, low_latency))
            batch_start_times.append(perf_counter() - result.inference_seconds)
            return result.candidates

        async with aclosing(self.map_ordered(infer_tile, tiles, len(tiles))) as results:
            return [candidates async for candidates in results], min(batch_start_times)

    async def annotate(self, image: bytes | ImageArray, detections: Detections) -> ImageArray:
        """Draw `detections` on `image`, and return RGB pixels of shape (height, width, 3)."""
        classes = self.info.config.classes
        return await self.executor.decode(
            partial(drawing.annotate, image, detections, classes), image
        )

    async def map_ordered[Item, Value](
        self,
        function: Callable[[Item], Awaitable[Value]],
        items: Iterable[Item],
        max_in_flight: int | None = None,
    ) -> AsyncGenerator[Value]:
        """Yield `function` of each of `items` in order, running `max_in_flight` concurrently.

        The default is just enough to keep the engine busy.
        """
        tasks: deque[asyncio.Future[Value]] = deque()
        try:
            for item in items:
                tasks.append(asyncio.ensure_future(function(item)))
                if len(tasks) >= (max_in_flight or self._saturating_count):
                    yield await tasks.popleft()
            while tasks:
                yield await tasks.popleft()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
