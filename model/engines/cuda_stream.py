"""The operations that need a real GPU. The rest of the CUDA engine also runs on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from model.errors import YolodError

TORCH_STREAM_POOL_SIZE = 32  # torch hands out this many streams per device, round-robin


class Stream(Protocol):
    """A FIFO queue of operations on a device, with its own cache of freed memory."""

    device: torch.device

    def activate(self) -> AbstractContextManager[None]:
        """Enqueue the block's operations on this stream. The other methods require this."""

    def synchronize(self, *, spin: bool = False) -> None:
        """Wait for all enqueued operations. `spin` wakes sooner, but occupies a core."""

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Capture `function`, which writes only to static buffers, and return its replay."""

    def allocate_filled(self, byte_counts: list[int], value: Tensor) -> list[Tensor]:
        """Allocate a tensor for each of `byte_counts`, in order, filled with the uint8 `value`.

        It allocates nothing else, since that would shift the addresses of these tensors.
        """

    def decode_jpegs(self, files: list[Tensor]) -> list[Tensor]:
        """Decode `files` into uninitialized uint8 tensors (3, height, width).

        Raises:
            RuntimeError: Any of `files` is invalid.
        """


class GraphStream:
    """A CUDA stream, whose graphs never run concurrently and so share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.default_stream(device).synchronize()  # which copies the weights
        self._stream = _acquire_stream(self)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._completion_event = torch.cuda.Event(blocking=True)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def synchronize(self, *, spin: bool = False) -> None:
        if spin:
            self._stream.synchronize()
        else:
            self._completion_event.record(self._stream)
            self._completion_event.synchronize()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        function()  # cuDNN chooses its kernels on the first call, which a capture does not allow
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would empty the allocator's cache on each capture. "thread_local" lets
        # other threads run other models meanwhile.
        graph.capture_begin(pool=self._memory_pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        graph.replay()  # the first launch uploads the graph
        return graph.replay

    def allocate_filled(self, byte_counts: list[int], value: Tensor) -> list[Tensor]:
        # One call for the whole batch, since each torch call releases and reacquires the GIL.
        split_and_copy = cast("Callable[..., tuple[Tensor, ...]]", torch.split_with_sizes_copy)
        return list(split_and_copy(value.expand(sum(byte_counts)), byte_counts))

    def decode_jpegs(self, files: list[Tensor]) -> list[Tensor]:
        from torchcodec.decoders import decode_jpeg  # type: ignore[attr-defined]

        return cast("list[Tensor]", decode_jpeg(files, device=self.device))


_stream_owners: WeakValueDictionary[tuple[torch.device, int], GraphStream] = WeakValueDictionary()


def _acquire_stream(owner: GraphStream) -> torch.cuda.Stream:
    """Return a stream that no other live owner has. A capture would record that one's work too."""
    for _ in range(TORCH_STREAM_POOL_SIZE):
        stream = torch.cuda.Stream(owner.device)
        if _stream_owners.setdefault((owner.device, stream.cuda_stream), owner) is owner:
            return stream
    raise YolodError(
        f"all {TORCH_STREAM_POOL_SIZE} CUDA streams of {owner.device} are in use; load fewer models"
    )
