"""The shared memory through which an HTTP worker passes inputs to the engine processes."""

import heapq
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from model.errors import InferenceError
from model.files import create_memory_file
from service.inference.messages import EngineDeadError

SLOT_BYTES = 64 << 20  # of address space; enough for a 4096x4096 input, or any `EncodedJpeg`
RETAINED_BYTES = 64 << 20  # of the slots' pages, which are slow to fault in again


class SlotPool:
    """`slot_count` slots in a sparse anonymous file, which has no name to leak.

    Only pages that have been written use memory, and those above `RETAINED_BYTES` are freed.
    """

    def __init__(self, slot_count: int) -> None:
        self.descriptor = create_memory_file("yolod-inputs")
        os.ftruncate(self.descriptor, slot_count * SLOT_BYTES)
        self._memory = mmap.mmap(self.descriptor, 0)
        # A heap, so that the lowest slots are reused and the others stay untouched.
        self._free_offsets = list(range(0, slot_count * SLOT_BYTES, SLOT_BYTES))
        self._resident_bytes = dict.fromkeys(self._free_offsets, 0)
        self._total_resident_bytes = 0

    def write(self, array: NDArray[np.uint8]) -> int:
        """Copy the contiguous `array` into a free slot, and return the slot's offset.

        Raises:
            InferenceError: If `array` is larger than a slot.
            EngineDeadError: If all slots are taken, because the engine is not responding.
        """
        if array.size > SLOT_BYTES:
            raise InferenceError(f"the input has {array.size} bytes, and the limit is {SLOT_BYTES}")
        if not self._free_offsets:
            raise EngineDeadError("the engine is not accepting requests")
        offset = heapq.heappop(self._free_offsets)
        self._memory[offset : offset + array.size] = array.data
        if (growth := array.size - self._resident_bytes[offset]) > 0:
            self._resident_bytes[offset] += growth
            self._total_resident_bytes += growth
        return offset

    def release(self, offset: int) -> None:
        """Free the slot at `offset`, once no engine can read it any more."""
        if self._total_resident_bytes > RETAINED_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE, offset, self._resident_bytes[offset])
            self._total_resident_bytes -= self._resident_bytes[offset]
            self._resident_bytes[offset] = 0
        heapq.heappush(self._free_offsets, offset)
