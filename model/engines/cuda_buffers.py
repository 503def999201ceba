"""Static buffers and batch sizes, which CUDA graphs require."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

CAPTURE_BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def get_capture_batch_sizes(max_batch: int) -> list[int]:
    """Return the CAPTURE_BATCH_SIZES below `max_batch`, then `max_batch`."""
    return [size for size in CAPTURE_BATCH_SIZES if size < max_batch] + [max_batch]


def get_padded_batch_size(image_count: int, max_batch: int) -> int:
    """Return the smallest captured batch size that holds `image_count` images."""
    return next(size for size in get_capture_batch_sizes(max_batch) if size >= image_count)


def view_prefix(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    """View the first elements of the flat `buffer` as `shape`."""
    return buffer[: math.prod(shape)].view(*shape)


class MirroredBuffer:
    """A flat tensor on `device`, and its copy in pinned memory as the NumPy `array`.

    Copies are asynchronous: synchronize the stream before the next access to `array`.
    """

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(length, dtype=dtype, device=device)
        self._host_tensor = torch.zeros(length, dtype=dtype, pin_memory=device.type == "cuda")
        self.array = self._host_tensor.numpy()

    def upload(self, elements: slice | None = None) -> None:
        """Copy `elements`, or all, from `array` to `tensor`."""
        self._copy(self._host_tensor, self.tensor, elements)

    def download(self, elements: slice | None = None) -> None:
        """Copy `elements`, or all, from `tensor` to `array`."""
        self._copy(self.tensor, self._host_tensor, elements)

    @staticmethod
    def _copy(source: Tensor, target: Tensor, elements: slice | None) -> None:
        if elements is not None:
            source, target = source[elements], target[elements]
        target.copy_(source, non_blocking=True)
