import os

import numpy as np
import pytest

from service.inference.messages import EngineDeadError
from service.inference.shared_memory import RETAINED_BYTES, SlotPool


def test_slots_keep_their_data_until_release_and_return_memory_afterward():
    pool, size = SlotPool(8), RETAINED_BYTES // 4
    offsets = [pool.write(np.full(size, value, np.uint8)) for value in range(8)]
    with pytest.raises(EngineDeadError, match="not accepting"):
        pool.write(np.zeros(1, np.uint8))
    for value, offset in enumerate(offsets):
        assert os.pread(pool.descriptor, 1, offset + size - 1) == bytes([value])
        pool.release(offset)
    assert os.fstat(pool.descriptor).st_blocks * 512 <= RETAINED_BYTES
    assert pool.write(np.zeros(1, np.uint8)) == offsets[0]
    os.close(pool.descriptor)
