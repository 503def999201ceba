"""Data-parallel training under torchrun. Without torchrun, the world size is 1."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from model.engines.devices import resolve_device

PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # other ranks block while rank 0 validates


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process prints, validates, and reads and writes the run's files."""
        return self.rank == 0

    def run_and_broadcast[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` in the main process, and return its result in every process."""
        if self.world_size == 1:
            return function()
        results = [function() if self.is_main_process else None]
        distributed.broadcast_object_list(results)
        return results[0]  # type: ignore[return-value]

    def create_progress_bar(self, items: Iterable[Any] | None = None, **options: Any) -> tqdm[Any]:
        """Return `tqdm(items, **options)`, disabled outside the main process."""
        interval, disable = 0.5 if sys.stderr.isatty() else 30, not self.is_main_process
        return tqdm(items, mininterval=interval, miniters=0, disable=disable, **options)

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over all processes. `values` is overwritten by the sum."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size


@contextmanager
def init_distributed(requested_device: str) -> Iterator[DistributedContext]:
    """Resolve `requested_device` for this rank, and join torchrun's process group if there is one.

    Raises:
        YolodError: The device is unavailable.
    """
    device = torch.device(resolve_device(requested_device, int(os.environ.get("LOCAL_RANK", 0))))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
