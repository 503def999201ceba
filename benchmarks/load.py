"""Load generation with wrk, over loopback and for a fixed duration."""

import json
import resource
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from model.cpu import get_available_cpu_count
from tests.support.servers import Server, build_taskset_prefix

ROUTE = "/v1/detect"


@dataclass(frozen=True)
class LoadResult:
    requests_per_second: float  # successful responses only
    p50_ms: float
    p99_ms: float
    failure_count: int
    rss_mib: list[float]  # sampled each second, summed over the server's processes
    load_generator_cores: float  # wrk's CPU time divided by the duration
    has_backlog: bool  # whether there were fewer responses than connections


def run_load(
    server: Server,
    image_paths: Sequence[Path],
    connection_count: int,
    duration: int,
    wrk_cores: Sequence[int] | None = None,
) -> LoadResult:
    """POST `image_paths` round-robin for `duration` seconds, with wrk pinned to any `wrk_cores`."""
    thread_count = min(connection_count, max(1, get_available_cpu_count() // 4))
    command = [
        *build_taskset_prefix(wrk_cores),
        "wrk",
        f"--threads={thread_count}",
        f"--connections={connection_count}",
        f"--duration={duration}s",
        "--timeout=60s",
        f"--script={Path(__file__).with_name('post.lua')}",
        server.url + ROUTE,
        "--",
        str(thread_count),
        *map(str, image_paths),
    ]
    initial_cpu_time, rss_mib = _get_child_cpu_time(), []
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(subprocess.check_output, command)
        while not future.done():
            wait([future], timeout=1)
            rss_mib.append(server.get_rss_mib())
    summary = json.loads(future.result().splitlines()[-1])
    return LoadResult(
        **summary,
        rss_mib=rss_mib,
        load_generator_cores=(_get_child_cpu_time() - initial_cpu_time) / duration,
        has_backlog=summary["requests_per_second"] * duration < connection_count,
    )


def wait_until_drained(server: Server, image_path: Path) -> None:
    """Check that `server` accepts `image_path`, and wait for its queued requests to finish."""
    headers = {"Content-Type": "application/octet-stream"}
    server.http.post(ROUTE, content=image_path.read_bytes(), headers=headers).raise_for_status()
    server.wait_until_idle()


def _get_child_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
