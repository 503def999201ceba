import asyncio
import threading
import time

from hypothesis import given
from hypothesis import strategies as st

from service.inference.batcher import DynamicBatcher
from service.inference.messages import EngineDeadError


async def submit_while_busy(items, cancelled=(), error=None, batch_timeout=None):
    """Submit "first", then `items` while it runs. Each item's key is its first letter."""
    batches, started, release = [], threading.Event(), threading.Event()

    def run_batch(batch):
        batches.append(batch)
        started.set()
        release.wait()
        if error:
            raise error
        return [item.upper() for item in batch]

    async def submit_late():
        return await batcher.submit("late", "l")

    batcher = DynamicBatcher(run_batch, slot_count=1, max_batch=2, batch_timeout=batch_timeout)
    futures = {"first": batcher.submit("first", "f")}
    started.wait()
    futures |= {item: batcher.submit(item, item[0]) for item in items}
    for item in cancelled:
        batcher.cancel(futures[item])
    if not batch_timeout:
        release.set()
    results = await asyncio.gather(*futures.values(), return_exceptions=True)
    release.set()
    results += await asyncio.gather(submit_late(), return_exceptions=True)
    assert batcher.pending_count == 0
    return batches, results


def test_batcher_groups_equal_keys_oldest_first():
    batches, results = asyncio.run(submit_while_busy(["a1", "b1", "a2", "a3", "b2"]))
    assert batches == [["first"], ["a1", "a2"], ["b1", "b2"], ["a3"], ["late"]]
    assert results == ["FIRST", "A1", "B1", "A2", "A3", "B2", "LATE"]


def test_batcher_never_runs_cancelled_items():
    batches, results = asyncio.run(submit_while_busy(["a1", "a2"], cancelled=["first", "a1"]))
    assert batches == [["first"], ["a2"], ["late"]]
    assert isinstance(results.pop(1), asyncio.CancelledError)
    assert results == ["FIRST", "A2", "LATE"]


def test_batcher_fails_pending_requests_on_fatal_error_or_timeout():
    for kwargs in ({"error": EngineDeadError("gone")}, {"batch_timeout": 0.1}):
        batches, results = asyncio.run(submit_while_busy(["a1", "b1"], **kwargs))
        assert batches == [["first"]]
        assert [type(result) for result in results] == [EngineDeadError] * 4


DELAY = st.sampled_from([0, 0.001, 0.003])
BEHAVIOR = st.sampled_from(["succeed", "succeed", "succeed", "fail the item", "fail the batch"])


@given(
    st.lists(st.tuples(DELAY, st.none() | DELAY, st.integers(0, 2), BEHAVIOR), max_size=25),
    st.integers(1, 3),
    st.integers(1, 5),
)
def test_batcher_resolves_each_item_once_with_its_own_result(plans, slot_count, max_batch):
    batches = []

    def run_batch(batch):
        batches.append(batch)
        time.sleep(0.001)
        behaviors = [plans[index][3] for index in batch]
        if "fail the batch" in behaviors:
            raise RuntimeError(*batch)
        return [
            -n if behavior == "succeed" else ValueError(n)
            for n, behavior in zip(batch, behaviors, strict=True)
        ]

    async def run_clients():
        batcher = DynamicBatcher(run_batch, slot_count=slot_count, max_batch=max_batch)

        async def run_client(index, delay, timeout, key, _):
            await asyncio.sleep(delay)
            async with asyncio.timeout(10 if timeout is None else timeout):
                return await batcher.submit(index, key)

        clients = (run_client(index, *plan) for index, plan in enumerate(plans))
        return await asyncio.gather(*clients, return_exceptions=True)

    for index, result in enumerate(asyncio.run(run_clients())):
        _, timeout, _, behavior = plans[index]
        if isinstance(result, TimeoutError):
            assert timeout is not None
        elif isinstance(result, RuntimeError):
            assert index in result.args
        elif behavior == "fail the item":
            assert result.args == (index,)
        else:
            assert result == -index
    executed = [index for batch in batches for index in batch]
    assert len(executed) == len(set(executed))
    assert all(len(b) <= max_batch and len({plans[n][2] for n in b}) == 1 for b in batches)
