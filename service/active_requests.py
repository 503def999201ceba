"""The ids of the requests that a worker is decoding, in memory that survives its crash."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MAX_REQUEST_ID_BYTES = 128
SLOT_COUNT = 1024

current_request_id: ContextVar[str] = ContextVar("current_request_id", default="")


class ActiveRequestTable:
    """Create it before forking the worker, which calls `record`. The parent calls `drain`."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, SLOT_COUNT * MAX_REQUEST_ID_BYTES)
        self._free_offsets = list(range(0, len(self._memory), MAX_REQUEST_ID_BYTES))

    @contextmanager
    def record(self, request_id: str) -> Iterator[None]:
        """Keep the ASCII `request_id` in the table during the block. This is thread-safe."""
        offset = self._free_offsets.pop()
        slot = slice(offset, offset + len(request_id))
        self._memory[slot] = request_id.encode()
        try:
            yield
        finally:
            self._memory[slot] = bytes(len(request_id))
            self._free_offsets.append(offset)

    def drain(self) -> list[str]:
        """Return and clear the ids that a dead worker left behind."""
        slots = [self._memory[n : n + MAX_REQUEST_ID_BYTES] for n in self._free_offsets]
        self._memory[:] = bytes(len(self._memory))
        return [slot.rstrip(b"\0").decode() for slot in slots if slot[0]]
