"""Measure the host's share of GPU serving, with an engine and a GPU decoder that do no work."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks import inputs, null_engine
from benchmarks.interleaving import run_interleaved
from benchmarks.load import run_load, wait_until_drained
from benchmarks.tables import Target, format_table, format_targets
from tests.support.servers import Server, run_yolod

WORKER_COUNT = 2
CONNECTION_COUNT = 64

WORKER_SPEEDUP = Target(
    "requests per worker CPU-second, GPU / CPU decoding", "at least", 5, "{:.2f}x"
)
ENGINE_CPU_TIME = Target("engine process CPU time per image", "at most", 80, "{:.0f} us")
WORKER_RSS = Target("memory of each HTTP worker, RSS", "at most", 150, "{:.0f} MB")
WORKER_PSS = Target("memory of each HTTP worker, PSS", "at most", 150, "{:.0f} MB")


@dataclass(frozen=True)
class HostCost:
    requests_per_second: float
    requests_per_worker_second: float
    engine_microseconds: float  # per image
    wrk_microseconds: float  # per request


@dataclass(frozen=True)
class NullServer:
    server: Server
    engine: psutil.Process
    workers: Sequence[psutil.Process]

    def measure_cost(self, image_paths: Sequence[Path], duration: int) -> HostCost:
        """Apply load for `duration` seconds, and divide each process's CPU time by the images."""
        initial_count = self.server.get_metric("yolod_batch_size_sum")
        worker_start, engine_start = _sum_cpu_time(self.workers), _sum_cpu_time([self.engine])
        load = run_load(self.server, image_paths, CONNECTION_COUNT, duration)
        wait_until_drained(self.server, image_paths[0])
        worker_time = _sum_cpu_time(self.workers) - worker_start
        engine_time = _sum_cpu_time([self.engine]) - engine_start
        if load.failure_count:
            raise RuntimeError(f"{load.failure_count} requests failed")
        # Unlike wrk's count, this includes the requests that were in flight when wrk stopped.
        image_count = self.server.get_metric("yolod_batch_size_sum") - initial_count
        return HostCost(
            load.requests_per_second,
            image_count / worker_time,
            engine_time / image_count * 1e6,
            load.load_generator_cores / load.requests_per_second * 1e6,
        )


def _sum_cpu_time(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextmanager
def _run_null_server(decoder: str, directory: Path) -> Iterator[NullServer]:
    flags = "--workers", WORKER_COUNT, "--device", "cpu", "--decoder", decoder
    env = {null_engine.DIRECTORY_VARIABLE: str(directory)}
    with run_yolod(*flags, port=0, program=null_engine.NULL_ENGINE_COMMAND, **env) as server:
        children = server.get_process_tree()[1:]
        (engine,) = (p for p in children if null_engine.get_pid_path(directory, p.pid).exists())
        yield NullServer(server, engine, [child for child in children if child != engine])


def _average_costs(costs: Sequence[HostCost]) -> HostCost:
    return HostCost(*map(fmean, zip(*(vars(cost).values() for cost in costs), strict=True)))


def measure_host(image_paths: Sequence[Path], duration: int, directory: Path) -> str:
    """Return the report. `directory` receives the recorded candidates."""
    null_engine.record_candidates(image_paths, directory)
    with _run_null_server("gpu", directory) as gpu_server:
        gpu_server.measure_cost(image_paths, duration)  # warm-up
        # Before the second server starts, because sharing its pages would lower the PSS.
        memory = [worker.memory_full_info() for worker in gpu_server.workers]
        with _run_null_server("cpu", directory) as cpu_server:
            cpu_server.measure_cost(image_paths, duration)
            runs = run_interleaved(
                partial(gpu_server.measure_cost, image_paths, duration),
                partial(cpu_server.measure_cost, image_paths, duration),
            )
    gpu, cpu = map(_average_costs, runs)
    headers = ["Decoding", "Requests/s", "Per worker CPU-second", "Engine, us", "wrk, us"]
    rows = [
        [name, *(f"{value:.0f}" for value in vars(cost).values())]
        for name, cost in (("null GPU", gpu), ("CPU", cpu))
    ]
    figures = {
        WORKER_SPEEDUP: gpu.requests_per_worker_second / cpu.requests_per_worker_second,
        ENGINE_CPU_TIME: gpu.engine_microseconds,
        WORKER_RSS: max(info.rss for info in memory) / 2**20,
        WORKER_PSS: max(info.pss for info in memory) / 2**20,
    }
    return f"{format_table(headers, rows)}\n\n{format_targets(figures, {'Measured': figures})}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs of about 500x375")
    parser.add_argument("--seconds", type=int, default=3, help="duration of each run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        image_paths = inputs.create_input_set(inputs.SMALL, args.image_directory, directory)
        print(measure_host(image_paths, args.seconds, directory))


if __name__ == "__main__":
    main()
