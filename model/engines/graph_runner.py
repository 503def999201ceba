"""One slot of the CUDA engine: from pixels or JPEGs to the candidates above a threshold."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.config import ModelConfig
from model.engines.cuda_buffers import (
    MirroredBuffer,
    get_capture_batch_sizes,
    get_padded_batch_size,
    view_prefix,
)
from model.engines.cuda_decoding import JpegLoader
from model.engines.cuda_stream import Stream
from model.processing.preprocessing import EncodedJpeg
from model.types import Candidates, ImageArray, Size

# Candidates copied to the host per image before their count is known. More need a second copy.
PREFETCHED_CANDIDATE_COUNT = 128


class ImageOutput(NamedTuple):
    """The `candidates` that reach a threshold, and whether the whole output `is_finite`."""

    candidates: Candidates
    is_finite: bool


class GraphRunner:
    """One batch in flight: its stream, its buffers, and a graph per shape and batch size."""

    def __init__(
        self,
        module: Callable[[Tensor], Tensor],
        stream: Stream,
        config: ModelConfig,
        max_batch: int,
    ) -> None:
        self._module, self.stream = module, stream
        self._config, self._max_batch = config, max_batch
        self._jpeg_loader: JpegLoader | None = None
        # Largest first: later graphs reuse its memory, and an oversized batch fails early.
        input_shapes = [
            (batch_size, height, width, 3)
            for batch_size in get_capture_batch_sizes(max_batch)
            for width, height in config.shapes
        ]
        input_shapes.sort(key=math.prod, reverse=True)
        with stream.activate():
            self._input = MirroredBuffer(math.prod(input_shapes[0]), torch.uint8, stream.device)
            outputs = [
                module(view_prefix(self._input.tensor, (1, height, width, 3)))
                for width, height in config.shapes
            ]
            self._column_count = outputs[0].shape[2]
            # The extra last row receives every candidate that is below its threshold.
            length = max_batch * max(output.numel() for output in outputs) + self._column_count
            self._candidates = MirroredBuffer(length, torch.float32, stream.device)
            self._thresholds = MirroredBuffer(max_batch, torch.float32, stream.device)
            # For each image: its number of candidates, and whether its output is finite.
            self._summaries = MirroredBuffer(2 * max_batch, torch.int64, stream.device)
            self._graphs = {
                shape: stream.capture_graph(partial(self._run_network, shape))
                for shape in input_shapes
            }
            stream.synchronize()

    def enable_jpeg_decoding(self) -> None:
        """Allocate the buffers and capture the graphs that `EncodedJpeg` inputs need."""
        with self.stream.activate():
            self._jpeg_loader = JpegLoader(
                self.stream, self._config, self._max_batch, self._input.tensor
            )
            self.stream.synchronize()

    def run(
        self,
        images: Sequence[ImageArray | EncodedJpeg],
        thresholds: Sequence[float],
        *,
        low_latency: bool = False,
    ) -> list[ImageOutput | None]:
        """Run a batch as `Detector.infer` does. A JPEG that was not fully decoded gives None."""
        results: list[ImageOutput | None] = [None] * len(images)
        width, height = _get_input_shape(images[0])
        with self.stream.activate():
            jpeg_indices = self._load_jpegs(images)
            indices = jpeg_indices + self._load_pixels(images, first_row=len(jpeg_indices))
            if not indices:
                return results
            self._thresholds.array[: len(indices)] = [thresholds[index] for index in indices]
            self._thresholds.upload()
            # Further rows keep stale pixels. No row's result depends on another's.
            self._graphs[get_padded_batch_size(len(indices), self._max_batch), height, width, 3]()
            outputs = self._read_outputs(len(indices), spin=low_latency)
        for index, output in zip(indices, outputs, strict=True):
            results[index] = output
        if self._jpeg_loader:
            for row in np.flatnonzero(self._jpeg_loader.find_truncated_rows()[: len(jpeg_indices)]):
                results[jpeg_indices[row]] = None
        return results

    def read_first_input(self, shape: Size) -> ImageArray:
        """Return the first row of the last batch's network input of `shape`, to verify it."""
        with self.stream.activate():
            pixels = view_prefix(self._input.tensor, (*shape[::-1], 3))
            return pixels.cpu().numpy().copy()

    def _load_jpegs(self, images: Sequence[ImageArray | EncodedJpeg]) -> list[int]:
        """Load the JPEGs in `images` into the first input rows, and return each row's index."""
        jpegs = {i: image for i, image in enumerate(images) if isinstance(image, EncodedJpeg)}
        if not jpegs or not self._jpeg_loader:
            return []
        indices = list(jpegs)
        return [indices[position] for position in self._jpeg_loader.load(list(jpegs.values()))]

    def _load_pixels(self, images: Sequence[ImageArray | EncodedJpeg], first_row: int) -> list[int]:
        """Load the arrays in `images` from `first_row` on, and return each row's index."""
        arrays = {i: image for i, image in enumerate(images) if isinstance(image, np.ndarray)}
        if arrays:
            pixels = list(arrays.values())
            elements = slice(first_row * pixels[0].size, (first_row + len(pixels)) * pixels[0].size)
            np.concatenate(
                pixels, out=self._input.array[elements].reshape(-1, *pixels[0].shape[1:])
            )
            self._input.upload(elements)
        return list(arrays)

    def _run_network(self, input_shape: Sequence[int]) -> None:
        """Run the network, and pack the candidates that reach their image's threshold in order."""
        candidates, batch_size = (
            self._module(view_prefix(self._input.tensor, input_shape)),
            input_shape[0],
        )
        # The negation keeps NaN scores, so that a threshold of -inf keeps the whole output.
        is_kept = ~(candidates[..., 4:].amax(2) < self._thresholds.tensor[:batch_size, None])
        summaries = view_prefix(self._summaries.tensor, (batch_size, 2))
        summaries[:, 0].copy_(is_kept.sum(1))
        summaries[:, 1].copy_(candidates.isfinite().flatten(1).all(1))
        packed, is_kept = self._candidates.tensor.view(-1, self._column_count), is_kept.flatten()
        rows = (is_kept.cumsum(0) - 1).masked_fill_(~is_kept, len(packed) - 1)
        packed.index_copy_(0, rows, candidates.flatten(0, 1))

    def _read_outputs(self, image_count: int, *, spin: bool) -> list[ImageOutput]:
        prefetched_length = image_count * PREFETCHED_CANDIDATE_COUNT * self._column_count
        self._summaries.download()
        self._candidates.download(slice(prefetched_length))
        self.stream.synchronize(spin=spin)
        summaries = self._summaries.array.reshape(-1, 2)[:image_count].tolist()
        length = sum(count for count, _ in summaries) * self._column_count
        if length > prefetched_length:
            self._candidates.download(slice(prefetched_length, length))
            self.stream.synchronize(spin=spin)
        packed = self._candidates.array[:length].reshape(-1, self._column_count).copy()
        outputs, start = [], 0
        for count, is_finite in summaries:
            outputs.append(ImageOutput(packed[start : start + count], bool(is_finite)))
            start += count
        return outputs


def _get_input_shape(image: ImageArray | EncodedJpeg) -> Size:
    if isinstance(image, EncodedJpeg):
        return image.geometry.input_shape
    return image.shape[1], image.shape[0]
