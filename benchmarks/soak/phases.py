"""The phases of the soak test. Each returns its figures, compared with their targets."""

import asyncio
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from benchmarks.load import ROUTE
from benchmarks.soak import faults, traffic
from benchmarks.soak.client import HttpClient, build_request
from benchmarks.soak.traffic import Case, ResponseStats, Traffic
from service.settings import ServeSettings
from tests.support.servers import Server, wait_until

INVALID_FILE_FRACTION = 0.05
DISCONNECT_FRACTION = 0.03
STALLED_CONNECTION_LIMIT = ServeSettings.model_fields["timeout"].default + 5  # seconds


class Check(NamedTuple):
    passed: bool
    figure: str
    target: str


def compute_p99(values: Sequence[float]) -> float:
    """The nearest-rank 99th percentile, which needs no arithmetic on infinite `values`."""
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def wait_until_no_requests(server: Server) -> None:
    """Wait until `server` has completed all requests, abandoned ones included."""
    wait_until(lambda: server.get_metric("yolod_requests_in_flight") == 1)  # this scrape


def check_responses(name: str, stats: ResponseStats) -> Check:
    """Check that each response was the idle server's, a 503 or a 504. Status 0 means none came."""
    counts = dict(sorted(stats.status_counts.items()))
    return Check(
        stats.incorrect_count == 0 and counts.get(200, 0) > 0,
        f"{name} {counts}, {stats.incorrect_count} incorrect",
        "none incorrect, and some 200",
    )


def check_memory(rss_mib: Sequence[float]) -> Check:
    """Compare means, since a single sample depends on whether a large image is being decoded."""
    window = max(1, len(rss_mib) // 5)
    early, late = statistics.mean(rss_mib[window : 2 * window]), statistics.mean(rss_mib[-window:])
    return Check(
        late < 1.05 * early,
        f"mean memory {early:.0f} MiB in the second fifth, {late:.0f} MiB in the last, "
        f"peak {max(rss_mib):.0f} MiB",
        "under 5% growth",
    )


class SoakTest:
    """Runs phases against `server`, which serves `capacity` of `images` per second."""

    def __init__(self, server: Server, images: list[bytes], capacity: float) -> None:
        self._server, self._images, self._capacity = server, images, capacity
        self._large_png = faults.create_large_png(images[0])

    async def record_expected_responses(self) -> None:
        """Send each request to the idle server. Call this before any phase."""
        image = self._images[0]
        invalid_files = [image[: len(image) // 2], b"%PDF-1.7 and no image", image[:100]]
        with closing(HttpClient(self._server.port)) as client:

            async def record_case(request: bytes) -> Case:
                return Case(request, await client.fetch_response(request))

            self._valid_cases = [await record_case(build_request(ROUTE, x)) for x in self._images]
            invalid_cases = [await record_case(build_request(ROUTE, x)) for x in invalid_files]
            self._png_case = await record_case(faults.build_batch_request(self._large_png))
        if b'"detections"' not in self._png_case.expected[1]:
            raise RuntimeError(f"the idle server refused the large PNG: {self._png_case.expected}")
        copy_count = len(self._images) * INVALID_FILE_FRACTION / (1 - INVALID_FILE_FRACTION)
        self._mixed_cases = self._valid_cases * len(invalid_cases)
        self._mixed_cases += invalid_cases * math.ceil(copy_count)

    async def run_overload(self, overload: float, duration: float) -> list[Check]:
        """Send `overload` times the capacity, with invalid files and disconnects."""
        requests, checks = await self._send_overload(overload, duration)
        fraction = requests.successes_per_second / self._capacity
        figure = f"throughput {requests.successes_per_second:.1f}/s, {fraction:.0%} of capacity"
        return [*checks, Check(fraction > 0.8, figure, "over 80%")]

    async def run_overload_with_faults(self, overload: float, duration: float) -> list[Check]:
        """As `run_overload`, beside `FaultyClients` and large PNGs."""
        port, png_stats = self._server.port, ResponseStats()
        clients = faults.FaultyClients(port, self._large_png)
        async with asyncio.TaskGroup() as tasks:
            fault_tasks = [
                tasks.create_task(clients.run()),
                tasks.create_task(faults.send_large_pngs(port, self._png_case, png_stats)),
            ]
            for task in fault_tasks:
                asyncio.get_running_loop().call_later(duration, task.cancel)
            health = tasks.create_task(traffic.measure_health_latencies(port, duration))
            rss_mib = tasks.create_task(traffic.sample_rss_mib(self._server, duration))
            _, checks = await self._send_overload(overload, duration)
        health_p99, max_stall = compute_p99(health.result()), max(clients.stalled_durations)
        return [
            *checks,
            check_responses("large PNGs", png_stats),
            check_memory(rss_mib.result()),
            Check(health_p99 < 1, f"/healthz on a new connection: p99 {health_p99:.3f} s", "< 1 s"),
            Check(
                max_stall < STALLED_CONNECTION_LIMIT,
                f"{len(clients.stalled_durations)} stalled connections, open for up to "
                f"{max_stall:.1f} s",
                f"< {STALLED_CONNECTION_LIMIT} s",
            ),
            Check(
                clients.unread_count > 0 and clients.abandoned_count > 0,
                f"{clients.unread_count} unread responses, {clients.abandoned_count} abandoned "
                "uploads",
                "some of each",
            ),
        ]

    async def run_beside_large_pngs(self, duration: float) -> list[Check]:
        """Send half the capacity, beside a client that sends only large PNGs."""
        port, png_stats = self._server.port, ResponseStats()
        requests = Traffic(port, self._valid_cases, self._capacity / 2)
        async with asyncio.TaskGroup() as tasks:
            png_task = tasks.create_task(faults.send_large_pngs(port, self._png_case, png_stats))
            await requests.run(duration)
            png_task.cancel()
        await asyncio.to_thread(wait_until_no_requests, self._server)
        p99, p50 = (
            compute_p99(requests.stats.latencies),
            statistics.median(requests.stats.latencies),
        )
        return [
            check_responses("small requests", requests.stats),
            check_responses("large PNGs", png_stats),
            Check(p99 < 0.5, f"small requests: p50 {p50:.3f} s, p99 {p99:.3f} s", "p99 < 0.5 s"),
        ]

    async def _send_overload(self, overload: float, duration: float) -> tuple[Traffic, list[Check]]:
        port, rate = self._server.port, overload * self._capacity
        requests = Traffic(port, self._mixed_cases, rate * (1 - DISCONNECT_FRACTION))
        # Other clients have not started yet, so blocking the event loop delays nothing.
        initial_statuses, initial_disconnects = self._read_counters()
        _, disconnects = await asyncio.gather(
            requests.run(duration),
            traffic.disconnect_early(port, self._images, rate * DISCONNECT_FRACTION, duration),
        )
        statuses, total_disconnects = await asyncio.to_thread(self._read_counters)
        statuses, counted = statuses - initial_statuses, total_disconnects - initial_disconnects
        sent_multiple = requests.sent_per_second / (1 - DISCONNECT_FRACTION) / self._capacity
        return requests, [
            Check(
                sent_multiple > 0.95 * overload,
                f"sent {sent_multiple:.1f} times the capacity",
                f"{overload:g}",
            ),
            check_responses("responses", requests.stats),
            Check(
                statuses == requests.stats.status_counts and counted == disconnects,
                f"counters {dict(statuses)}, {counted} of {disconnects} disconnects",
                "equal to the client's",
            ),
        ]

    def _read_counters(self) -> tuple[Counter[int], int]:
        """Once no request is in flight, count `ROUTE`'s responses by status, and disconnects."""
        wait_until_no_requests(self._server)
        get_metric = self._server.get_metric
        statuses = {
            code: int(get_metric("yolod_requests_total", route=ROUTE, code=str(code)))
            for code in (200, 400, 408, 415, 499, 500, 503, 504)
        }
        disconnects = get_metric("yolod_requests_total", route=traffic.DISCONNECT_ROUTE)
        return Counter(statuses), int(disconnects)
