"""Open-loop requests whose responses are checked, and probes of the server's health."""

import asyncio
import itertools
import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from benchmarks.soak.client import HOST, HttpClient, Response, build_request
from tests.support.servers import Server

# Clients that disconnect read no status code, so they use a route with separate counters.
DISCONNECT_ROUTE = "/hf/object-detection"
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: soak\r\n\r\n"
OVERLOAD_STATUSES = (503, 504)
RESPONSE_TIMEOUT = 65  # seconds; over the server's deadlines for an upload and its result


@dataclass(frozen=True)
class Case:
    """A request, with the response that the idle server gave."""

    request: bytes
    expected: Response


@dataclass
class ResponseStats:
    status_counts: Counter[int] = field(default_factory=Counter)
    incorrect_count: int = 0
    in_flight_count: int = 0
    latencies: list[float] = field(default_factory=list)  # seconds; infinite without a result

    def record_response(self, case: Case, start_time: float, response: Response) -> None:
        is_expected = response == case.expected
        self.status_counts[response[0]] += 1
        self.incorrect_count += not is_expected and response[0] not in OVERLOAD_STATUSES
        self.latencies.append(monotonic() - start_time if is_expected else math.inf)


async def iter_ticks(rate: float, duration: float = math.inf) -> AsyncIterator[float]:
    """Yield `rate` scheduled times per second for `duration` seconds, each when it is due."""
    start_time = monotonic()
    for index in itertools.takewhile(lambda index: index < rate * duration, itertools.count()):
        scheduled_time = start_time + index / rate
        if (delay := scheduled_time - monotonic()) > 0.005:
            await asyncio.sleep(delay)
        yield min(scheduled_time, monotonic())


class Traffic:
    """Sends `request_rate` requests per second, chosen from `cases`, whatever the responses."""

    def __init__(self, port: int, cases: Sequence[Case], request_rate: float) -> None:
        self._port, self._cases, self._request_rate = port, cases, request_rate
        self.stats = ResponseStats()
        self.sent_per_second = self.successes_per_second = 0.0

    async def run(self, duration: float) -> None:
        """Send for `duration` seconds, then wait for responses. A missing one is incorrect."""
        rng, stats, start_time = random.Random(0), self.stats, monotonic()
        with closing(HttpClient(self._port)) as client:
            async for scheduled_time in iter_ticks(self._request_rate, duration):
                case = rng.choice(self._cases)
                stats.in_flight_count += 1
                await client.send_request(case.request, partial(self._check, case, scheduled_time))
            elapsed = max(monotonic() - start_time, duration)
            self.sent_per_second = (stats.status_counts.total() + stats.in_flight_count) / elapsed
            self.successes_per_second = stats.status_counts[200] / elapsed
            async for _ in iter_ticks(10, RESPONSE_TIMEOUT):
                if not stats.in_flight_count:
                    break

    def _check(self, case: Case, scheduled_time: float, response: Response) -> None:
        self.stats.in_flight_count -= 1
        self.stats.record_response(case, scheduled_time, response)


async def disconnect_early(port: int, images: Sequence[bytes], rate: float, duration: float) -> int:
    """Disconnect during uploads or before responses, and return the number of requests."""

    async def send_and_disconnect(data: bytes) -> None:
        _, writer = await asyncio.open_connection(HOST, port)
        with closing(writer):
            writer.write(data)
            await asyncio.sleep(0.1)

    rng, request_count = random.Random(0), 0
    async with asyncio.TaskGroup() as tasks:
        async for _ in iter_ticks(rate, duration):
            request = build_request(DISCONNECT_ROUTE, rng.choice(images))
            tasks.create_task(send_and_disconnect(request[: rng.choice([5000, None])]))
            request_count += 1
    return request_count


async def measure_health_latencies(port: int, duration: float) -> list[float]:
    """Time /healthz on ten new connections per second. A failure has infinite latency."""

    async def measure_latency(start_time: float) -> float:
        with closing(HttpClient(port)) as client, suppress(OSError):  # including TimeoutError
            async with asyncio.timeout(RESPONSE_TIMEOUT):
                if (await client.fetch_response(HEALTH_REQUEST))[0] == 200:
                    return monotonic() - start_time
        return math.inf

    probes = [asyncio.create_task(measure_latency(tick)) async for tick in iter_ticks(10, duration)]
    return await asyncio.gather(*probes)


async def sample_rss_mib(server: Server, duration: float) -> list[float]:
    """Sample the resident memory of all the server's processes twice per second."""
    return [await asyncio.to_thread(server.get_rss_mib) async for _ in iter_ticks(2, duration)]
