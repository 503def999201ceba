"""`yolod detect`: detections in images, videos and camera streams, printed as JSON Lines."""

import asyncio
import itertools
import json
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from model.errors import YolodError
from model.files import OutputError, reserve_unused_path, write_atomically
from model.processing.drawing import encode_jpeg
from model.types import ImageArray
from service.api.schemas import build_detection_response
from service.cli import sources
from service.cli.output import print_line, print_warning
from service.cli.preview import PreviewWindow
from service.cli.sources import STANDARD_INPUT, ImageSource
from service.cli.urls import redact_url
from service.cli.video import Frame, FrameReader
from service.inference.client import DetectionResult, EngineClient
from service.inference.in_process import create_command_client
from service.settings import DetectSettings

if TYPE_CHECKING:
    from model.datasets.writer import DatasetImage, DatasetWriter


@dataclass(frozen=True)
class Outcome:
    """The detections in one image or frame, and the images that the outputs need."""

    result: DetectionResult
    annotated: ImageArray | None
    dataset_image: "DatasetImage | None"


class WindowClosed(Exception):
    """The user closed the preview window."""


def run(settings: DetectSettings) -> None:
    """Process `settings.sources`. Raises `YolodError` at the end if any of them failed."""
    sources.validate_sources(settings.sources)
    window = PreviewWindow() if settings.show else None
    command = DetectCommand(create_command_client(settings), settings, window)
    try:
        asyncio.run(_run_until_terminated(command))
        if window:
            window.wait_until_closed()
    except WindowClosed:
        pass
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    if command.failure_count:
        raise YolodError(f"{command.failure_count} of the inputs failed")


async def _run_until_terminated(command: "DetectCommand") -> None:
    """Cancel `command` on SIGTERM, as `asyncio.run` does on SIGINT, so that it ends its outputs."""
    task = asyncio.create_task(command.run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task


class DetectCommand:
    """One invocation, which prints a line for each image or frame and counts failed inputs."""

    def __init__(
        self,
        client: EngineClient,
        settings: DetectSettings,
        window: PreviewWindow | None,
        open_video: Callable[[str, int], FrameReader] = sources.open_video,
    ) -> None:
        self._client, self._settings, self._window = client, settings, window
        self._open_video = open_video
        self._params = client.build_postprocess_params(settings)
        self._dataset: DatasetWriter | None = None
        # A blocking read inside the event loop could not be interrupted.
        has_input = STANDARD_INPUT in settings.sources
        self._input_images = [sources.read_standard_input()] if has_input else []
        self.failure_count = 0

    async def run(self) -> None:
        """Process the sources in order. Raises `OutputError` at the first failed write."""
        settings, info = self._settings, self._client.info
        with ExitStack() as stack:
            if settings.save and settings.format:
                from model.datasets.writer import open_dataset_writer

                classes = info.config.classes, self._params.class_ids
                self._dataset = stack.enter_context(
                    open_dataset_writer(settings.save, settings.format, *classes, info.name)
                )
            for is_video, group in itertools.groupby(settings.sources, sources.is_video):
                if is_video:
                    for source in group:
                        await self._process_video(source)
                else:
                    await self._process_images([i for s in group for i in self._find_images(s)])

    def _find_images(self, source: str) -> list[ImageSource]:
        if source == STANDARD_INPUT:
            return self._input_images
        images = sources.find_images(Path(source), self._settings.save)
        if not images:
            self._report_failure(source, "the directory contains no images")
        return images

    async def _process_images(self, images: list[ImageSource]) -> None:
        async def detect_file(image: ImageSource) -> tuple[ImageSource, Outcome | Exception]:
            try:
                return image, await self._detect(image.read_bytes())
            except (OSError, YolodError) as error:
                return image, error

        progress_bar = tqdm(images, unit="image", disable=None, leave=False)
        async with aclosing(self._client.map_ordered(detect_file, progress_bar)) as outcomes:
            async for image, outcome in outcomes:
                if isinstance(outcome, Exception):
                    self._report_failure(str(image.path), outcome)
                    continue
                saved_path = self._save_image(image.output_name, outcome)
                self._report_result({"source": str(image.path)}, saved_path, outcome)

    async def _process_video(self, source: str) -> None:
        name = redact_url(source)
        try:
            with closing(self._open_video(source, self._settings.frame_stride)) as reader:
                await self._process_frames(name, sources.get_video_stem(source), reader)
                reader.raise_for_errors()
        except OutputError:
            raise
        except YolodError as error:
            self._report_failure(name, error)

    async def _process_frames(self, name: str, stem: str, reader: FrameReader) -> None:
        async def detect_frame(frame: Frame | None) -> tuple[Frame, Outcome] | None:
            return (frame, await self._detect(frame.pixels)) if frame else None

        writer, output_directory = None, self._settings.save
        # Live frames run one at a time, so that the results never lag behind the source.
        outcomes = self._client.map_ordered(detect_frame, reader, 1 if reader.is_live else None)
        progress_bar = tqdm(total=reader.frame_count, unit="frame", disable=None, leave=False)
        with progress_bar, ExitStack() as stack:
            async with aclosing(outcomes):
                async for item in outcomes:
                    if item is None:
                        self._update_window(None)
                        continue
                    frame, outcome = item
                    if output_directory and not self._dataset and outcome.annotated is not None:
                        from service.cli.video_writer import open_video_writer

                        path = output_directory / f"{stem}.mp4"
                        writer = writer or stack.enter_context(open_video_writer(path))
                        writer.write(replace(frame, pixels=outcome.annotated))
                        saved_path: Path | None = writer.path
                    else:
                        saved_path = self._save_image(Path(f"{stem}_{frame.index:06}.jpg"), outcome)
                    position = {"frame": frame.index, "timestamp": round(frame.timestamp, 6)}
                    self._report_result({"source": name, **position}, saved_path, outcome)
                    progress_bar.update(frame.index + 1 - progress_bar.n)

    async def _detect(self, image: bytes | ImageArray) -> Outcome:
        result = await self._client.detect(image, self._params)
        annotated = dataset_image = None
        if self._dataset:
            from model.datasets.writer import encode_dataset_image

            encode = partial(encode_dataset_image, image)
            dataset_image = await self._client.executor.decode(encode, image)
        if self._window or (self._settings.save and not self._dataset):
            annotated = await self._client.annotate(image, result.detections)
        return Outcome(result, annotated, dataset_image)

    def _save_image(self, name: Path, outcome: Outcome) -> Path | None:
        """Write the output that the settings select, if any, and return its image's path."""
        result = outcome.result
        if self._dataset and (image := outcome.dataset_image):
            return self._dataset.add_image(name, image, result.image_size, result.detections)
        if not self._settings.save or outcome.annotated is None:
            return None
        with (
            reserve_unused_path(self._settings.save / name.with_suffix(".jpg")) as output_path,
            write_atomically(output_path) as temporary_path,
        ):
            temporary_path.write_bytes(encode_jpeg(outcome.annotated))
        return output_path

    def _report_result(
        self, fields: Mapping[str, object], saved_path: Path | None, outcome: Outcome
    ) -> None:
        response = build_detection_response(self._client.info, outcome.result, self._settings.top_k)
        saved = {"saved": str(saved_path)} if saved_path else {}
        print_line(json.dumps({**fields, **saved, **response}))
        self._update_window(outcome.annotated)

    def _update_window(self, annotated: ImageArray | None) -> None:
        if self._window:
            self._window.update(annotated)
            if not self._window.is_open:
                raise WindowClosed

    def _report_failure(self, source: str, cause: Exception | str) -> None:
        self.failure_count += 1
        detail = getattr(cause, "strerror", None) or str(cause)
        print_line(json.dumps({"source": source, "error": detail}))
        print_warning(source, detail)
