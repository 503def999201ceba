"""Thread pools for CPU-bound work, in which large images cannot delay small ones."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from model.cpu import COMPUTE_NICENESS
from model.errors import ImageTooLargeError
from model.processing.decoding import PROCESS_MEMORY_BUDGET
from model.processing.memory_budget import MemoryBudget
from model.types import ImageArray
from service.active_requests import ActiveRequestTable, current_request_id

MAX_SMALL_FILE_BYTES = 8 << 20
MAX_SMALL_DECODE_BYTES = 32 << 20  # the peak memory of a 4-megapixel PNG
LARGE_POOL_NICENESS = 2 * COMPUTE_NICENESS


class DecodeExecutor:
    """A pool for small inputs and another for large ones, each sized for `core_count` cores.

    A cancelled call returns only when no thread refers to its input any more, so the caller's
    memory accounting stays true. Each running call's request id is kept in `active_requests`.
    """

    def __init__(self, core_count: int, active_requests: ActiveRequestTable | None = None) -> None:
        self.core_count = core_count
        self._active_requests = active_requests or ActiveRequestTable()
        self._small_pool = ThreadPoolExecutor(
            core_count + 2, "decode", os.nice, (COMPUTE_NICENESS,)
        )
        self._large_pool = ThreadPoolExecutor(
            core_count, "decode-large", os.nice, (LARGE_POOL_NICENESS,)
        )

    async def run[Value](self, function: Callable[[], Value], input_bytes: int = 0) -> Value:
        """Call `function` on the pool that suits an input of `input_bytes`."""
        is_small = input_bytes <= MAX_SMALL_FILE_BYTES
        return await self._run(self._small_pool if is_small else self._large_pool, function)

    async def decode[Value](
        self, function: Callable[[MemoryBudget], Value], image: bytes | ImageArray
    ) -> Value:
        """Call `function`, which decodes `image` within the memory budget that it is given."""
        if not isinstance(image, bytes) or len(image) <= MAX_SMALL_FILE_BYTES:
            with suppress(
                ImageTooLargeError
            ):  # raised from the header, before any pixel is decoded
                return await self.run(partial(function, MemoryBudget(MAX_SMALL_DECODE_BYTES)))
        return await self._run(self._large_pool, partial(function, PROCESS_MEMORY_BUDGET))

    async def _run[Value](self, pool: ThreadPoolExecutor, function: Callable[[], Value]) -> Value:
        # The pool's queue keeps a cancelled item, so the item holds `function` only indirectly.
        holder, request_id = [function], current_request_id.get()

        def call() -> Value:
            with self._active_requests.record(request_id):
                return holder.pop()()

        future = pool.submit(call)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.cancel():
                holder.clear()
            else:
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise
