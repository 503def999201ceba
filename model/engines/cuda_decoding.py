"""Batched JPEG decoding on a GPU, into the network's input buffer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.config import ModelConfig
from model.engines.cuda_buffers import (
    MirroredBuffer,
    get_capture_batch_sizes,
    get_padded_batch_size,
    view_prefix,
)
from model.engines.cuda_resizing import (
    BYTES_PER_PIXEL,
    ResizePlan,
    gather_pixels,
    plan_resize,
    reduce_into_pool,
    sample_bilinear,
)
from model.engines.cuda_stream import Stream
from model.processing.preprocessing import EncodedJpeg
from model.types import Size

MAX_CHUNK_PIXELS = 25_000_000  # per decoder call, unless one image has more
# A large chunk first allocates and frees one block that holds all of its tensors. The allocator
# then splits that block, instead of caching a new one for each larger size that it encounters.
ARENA_BYTES, MAX_BYTES_WITHOUT_ARENA = 400_000_000, 24_000_000
SCRUB_VALUE = 128  # fills the decoder's output beforehand; libjpeg fills missing blocks alike
# The last pixel of a truncated image: unwritten or without coefficients, or zero in YCbCr.
TRUNCATION_COLORS = ((SCRUB_VALUE, SCRUB_VALUE, SCRUB_VALUE), (0, 135, 0))


def split_into_chunks(pixel_counts: Sequence[int], max_pixels: int) -> Iterator[range]:
    """Split the indices of `pixel_counts` into runs of at most `max_pixels`, or of one image."""
    start, total = 0, 0
    for index, pixel_count in enumerate(pixel_counts):
        if total and total + pixel_count > max_pixels:
            yield range(start, index)
            start, total = index, 0
        total += pixel_count
    yield range(start, len(pixel_counts))


class JpegLoader:
    """Decodes and resizes up to `max_batch` JPEGs into the first rows of `network_input`.

    `network_input` is a flat uint8 tensor. Every method requires `stream` to be active.
    """

    def __init__(
        self, stream: Stream, config: ModelConfig, max_batch: int, network_input: Tensor
    ) -> None:
        self._stream, self._max_batch, device = stream, max_batch, stream.device
        # Box reduction leaves each side at most twice as long as the input's.
        max_pool_pixels = max_batch * max(4 * width * height for width, height in config.shapes)
        self._pool = torch.zeros(
            max_pool_pixels * BYTES_PER_PIXEL, dtype=torch.uint8, device=device
        )
        # One buffer per shape, so that the stale tables of padding rows still index the pool.
        self._tables = {
            shape: MirroredBuffer(max_batch * 4 * sum(shape), torch.int32, device)
            for shape in config.shapes
        }
        self._last_pixel_offsets = MirroredBuffer(max_batch, torch.int32, device)
        self._last_pixels = MirroredBuffer(max_batch * 3, torch.uint8, device)
        self._padding = torch.tensor(config.padding, dtype=torch.uint8, device=device)
        self._scrub_value = torch.full((1,), SCRUB_VALUE, dtype=torch.uint8, device=device)
        self._graphs = {
            (batch_size, shape): stream.capture_graph(
                partial(self._resize, view_prefix(network_input, (batch_size, *shape[::-1], 3)))
            )
            for batch_size in reversed(get_capture_batch_sizes(max_batch))
            for shape in config.shapes
        }

    def load(self, jpegs: Sequence[EncodedJpeg]) -> list[int]:
        """Enqueue the loading of `jpegs`, which have one input shape.

        Returns:
            For each row written, its index in `jpegs`. Files that fail to decode get no row.
        """
        plans = [plan_resize(jpeg.geometry, jpeg.orientation) for jpeg in jpegs]
        files = [torch.from_numpy(jpeg.data) for jpeg in jpegs]
        indices: list[int] = []
        offsets = [0]  # of each row's image in the pool, then of the free space
        pixel_counts = [plan.source_size[0] * plan.source_size[1] for plan in plans]
        for chunk in split_into_chunks(pixel_counts, MAX_CHUNK_PIXELS):
            self._decode_into_pool(chunk, files, plans, indices, offsets)
        if indices:
            shape, row_count = jpegs[0].geometry.input_shape, len(indices)
            tables = self._tables[shape].array.reshape(self._max_batch, 4, -1)[:row_count]
            tables[:] = [plans[index].table for index in indices]
            boundaries = np.array(offsets, np.int32)
            tables[:, :2, shape[0] :] += boundaries[:-1, None, None]
            self._last_pixel_offsets.array[:row_count] = boundaries[1:] - 1
            self._tables[shape].upload()
            self._last_pixel_offsets.upload()
            self._graphs[get_padded_batch_size(row_count, self._max_batch), shape]()
            self._last_pixels.download()
        return indices

    def find_truncated_rows(self) -> NDArray[np.bool_]:
        """After `load` and a synchronization, return whether each row's file may be truncated."""
        matches = self._last_pixels.array.reshape(-1, 1, 3) == TRUNCATION_COLORS
        return np.asarray(matches.all(2).any(1))

    def _decode_into_pool(
        self,
        chunk: range,
        files: Sequence[Tensor],
        plans: Sequence[ResizePlan],
        indices: list[int],
        offsets: list[int],
    ) -> None:
        """Decode the `chunk` of `files`, and extend `indices` and `offsets` by each success."""
        images = self._decode_into_scrubbed_memory(
            [files[index] for index in chunk],
            [plans[index].source_size for index in chunk],
        )
        if images is None:
            if len(chunk) > 1:  # bisect, since each failure also costs TorchCodec a new decoder
                for half in chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]:
                    self._decode_into_pool(half, files, plans, indices, offsets)
            return
        groups: defaultdict[tuple[Size, Size], dict[int, Tensor]] = defaultdict(dict)
        for index, image in zip(chunk, images, strict=True):
            groups[plans[index].source_size, plans[index].factors][index] = image
        for group in groups.values():
            plan = plans[next(iter(group))]
            reduce_into_pool(list(group.values()), plan, self._pool, offsets[-1])
            for index in group:
                indices.append(index)
                offsets.append(offsets[-1] + plan.reduced_size[0] * plan.reduced_size[1])

    def _decode_into_scrubbed_memory(
        self, files: list[Tensor], sizes: Sequence[Size]
    ) -> list[Tensor] | None:
        """Decode `files` to tensors (3, height, width) in which unwritten bytes are SCRUB_VALUE.

        The decoder allocates uninitialized outputs, and may leave part of a corrupt image
        unwritten. So blocks of the same sizes are filled and freed first, for it to reuse.

        Returns:
            None if decoding fails, or if an output is not its scrubbed block or not of its `sizes`.
        """
        stream, byte_counts = self._stream, [3 * width * height for width, height in sizes]
        try:
            if sum(byte_counts) > MAX_BYTES_WITHOUT_ARENA:
                torch.empty(ARENA_BYTES, dtype=torch.uint8, device=stream.device)
            blocks = stream.allocate_filled(byte_counts, self._scrub_value)
            addresses = [block.data_ptr() for block in blocks]
            del blocks
            images = stream.decode_jpegs(files)
        except RuntimeError:  # a device fault is sticky, so the next operation raises it again
            return None
        actual = [(image.data_ptr(), image.shape) for image in images]
        shapes = [(3, height, width) for width, height in sizes]
        return images if actual == list(zip(addresses, shapes, strict=True)) else None

    def _resize(self, output: Tensor) -> None:
        batch_size, height, width, _ = output.shape
        tables = view_prefix(self._tables[width, height].tensor, (batch_size, 4, width + height))
        sample_bilinear(self._pool, tables, self._padding, output)
        last_pixels = gather_pixels(self._pool, self._last_pixel_offsets.tensor)
        self._last_pixels.tensor.view(-1, 3).copy_(last_pixels)
