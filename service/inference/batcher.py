"""A queue that passes waiting items to a blocking function in batches.

There is no timer: a free slot takes whatever is queued, so a single item never waits and batches
grow with the load. Each slot is a thread that dequeues its next batch itself, because waiting for
a busy event loop would leave the engine idle. Callers bound the number of items that they submit.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice

from service.inference.messages import EngineDeadError

type Batch[Item, Result] = dict[asyncio.Future[Result], Item]


class DynamicBatcher[Item, Result]:
    """Batches items of equal key, oldest first. Call its methods from one event loop.

    Args:
        run_batch: Returns a result or an exception for each item. If it raises, the whole batch
            fails; if it raises `EngineDeadError`, so does every pending and later item.
        slot_count: The number of threads that call `run_batch`.
        max_batch: The maximum number of items in one call.
        batch_timeout: Seconds after which a running call counts as an `EngineDeadError`.
        niceness: Added to the niceness of the threads that call `run_batch`.
    """

    def __init__(
        self,
        run_batch: Callable[[list[Item]], Sequence[Result | Exception]],
        *,
        slot_count: int,
        max_batch: int,
        batch_timeout: float | None = None,
        niceness: int = 0,
    ) -> None:
        self.fatal_error: EngineDeadError | None = None
        self._run_batch, self._max_batch, self._batch_timeout = run_batch, max_batch, batch_timeout
        self._executor = ThreadPoolExecutor(slot_count, "engine", os.nice, (niceness,))
        self._pending_keys: dict[asyncio.Future[Result], Hashable] = {}  # queued or running
        self._sequence_numbers = count()
        self._timer: asyncio.TimerHandle | None = None  # armed while items are pending
        self._lock = threading.Lock()  # guards the three fields below
        self._free_slots = list(range(slot_count))
        self._queues: dict[Hashable, dict[asyncio.Future[Result], tuple[int, Item]]] = {}
        self._start_times: dict[int, float] = {}  # of each busy slot's batch

    @property
    def pending_count(self) -> int:
        """The number of items that are queued or running."""
        return len(self._pending_keys)

    def submit(self, item: Item, key: Hashable) -> asyncio.Future[Result]:
        """Queue `item`, to share a batch only with items of equal `key`.

        Raises:
            EngineDeadError: If `fatal_error` is set.
        """
        if self.fatal_error:
            raise EngineDeadError(*self.fatal_error.args)
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._pending_keys[future] = key
        with self._lock:
            self._queues.setdefault(key, {})[future] = next(self._sequence_numbers), item
            slot = self._free_slots.pop() if self._free_slots else None
        if slot is not None:
            self._executor.submit(self._run_worker, slot, loop)
        if (timeout := self._batch_timeout) and not self._timer:
            self._timer = loop.call_later(timeout, self._check_batch_timeout, timeout)
        return future

    def cancel(self, future: asyncio.Future[Result]) -> None:
        """Cancel `future` and drop its item if that is still queued. A running item completes."""
        key = self._pending_keys.get(future)
        with self._lock:
            was_queued = self._queues.get(key, {}).pop(future, None) is not None
        if was_queued:
            del self._pending_keys[future]
            future.cancel()

    def _dequeue_batch(self, slot: int) -> Batch[Item, Result]:
        """Take the oldest item and others of its key, or free `slot` if nothing is queued."""
        with self._lock:
            queues = [queue for queue in self._queues.values() if queue]
            if queues and not self.fatal_error:
                queue = min(queues, key=lambda queue: next(iter(queue.values()))[0])
                self._start_times[slot] = time.monotonic()
                futures = list(islice(queue, self._max_batch))
                return {future: queue.pop(future)[1] for future in futures}
            self._start_times.pop(slot, None)
            self._free_slots.append(slot)
            return {}

    def _run_worker(self, slot: int, loop: asyncio.AbstractEventLoop) -> None:
        while batch := self._dequeue_batch(slot):
            try:
                outcomes = list(zip(batch, self._run_batch(list(batch.values())), strict=True))
            except Exception as error:
                outcomes = [(future, error) for future in batch]
                if isinstance(error, EngineDeadError):
                    self.fatal_error = error
            with suppress(RuntimeError):  # the loop has closed, so no caller is waiting
                loop.call_soon_threadsafe(self._resolve_futures, outcomes)

    def _resolve_futures(
        self, outcomes: Iterable[tuple[asyncio.Future[Result], Result | Exception]]
    ) -> None:
        if self.fatal_error:
            outcomes = [*outcomes, *((future, self.fatal_error) for future in self._pending_keys)]
            with self._lock:
                self._queues.clear()
        for future, outcome in outcomes:
            self._pending_keys.pop(future, None)
            if future.done():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        if self._timer and not self._pending_keys:  # or it would keep a replaced model in memory
            self._timer.cancel()
            self._timer = None

    def _check_batch_timeout(self, timeout: float) -> None:
        """Fail if the oldest running batch is overdue, or else check again at its deadline."""
        now = time.monotonic()
        with self._lock:
            remaining = min(self._start_times.values(), default=now) + timeout - now
        if remaining <= 0:
            self.fatal_error = EngineDeadError(f"the engine has not responded for {timeout:g} s")
            self._resolve_futures([])
        elif self._pending_keys:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(remaining, self._check_batch_timeout, timeout)
        else:
            self._timer = None
