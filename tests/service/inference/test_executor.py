import asyncio
import threading
import weakref
from functools import partial

import pytest

from model.errors import ImageTooLargeError
from service.inference.executor import MAX_SMALL_DECODE_BYTES, DecodeExecutor


class Body:
    """An input whose lifetime a weak reference can observe."""


def decode(byte_count, release, memory_budget):
    with memory_budget.reserve(byte_count, (1, 1)):
        assert release.wait(30)
    return byte_count


def test_small_decode_completes_while_large_ones_wait():
    blocked, released = threading.Event(), threading.Event()
    released.set()

    async def run():
        executor, large_bytes = DecodeExecutor(1), 20 * MAX_SMALL_DECODE_BYTES
        large = [executor.decode(partial(decode, large_bytes, blocked), b"") for _ in range(16)]
        large = asyncio.gather(*large)
        await asyncio.sleep(0.05)
        assert await executor.decode(partial(decode, 1, released), b"") == 1
        assert not large.done()
        blocked.set()
        assert await large == [large_bytes] * 16
        with pytest.raises(ImageTooLargeError, match="the limit is 1024 MB"):
            await executor.decode(partial(decode, 2 << 30, released), b"")

    asyncio.run(run())


def test_cancelled_call_returns_only_when_its_input_is_free():
    started, release = threading.Event(), threading.Event()

    def hold(body):
        started.set()
        assert release.wait(30)

    async def run():
        executor, body = DecodeExecutor(1), Body()
        reference = weakref.ref(body)
        running = asyncio.create_task(executor.run(partial(hold, None), 1 << 30))
        queued = asyncio.create_task(executor.run(partial(hold, body), 1 << 30))
        del body
        await asyncio.to_thread(started.wait)
        running.cancel(), queued.cancel()
        await asyncio.wait([queued])
        del queued
        await asyncio.sleep(0.05)
        assert (reference(), running.done()) == (None, False)
        release.set()
        await asyncio.wait([running])
        assert running.cancelled()

    asyncio.run(run())
