"""Paired runs of yolod and a baseline on a CPU."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks import inputs
from benchmarks.interleaving import run_interleaved
from benchmarks.load import LoadResult, run_load, wait_until_drained
from benchmarks.results import EngineThroughput, PairedRuns, SweepResult
from benchmarks.server_configs import (
    NULL_ENGINE_BASELINES,
    NULL_ENGINE_YOLOD,
    YOLOD,
    ServerConfig,
    WorkerSetting,
)
from model.checkpoint import Checkpoint
from model.cpu import get_available_cpu_count
from model.engines.factory import create_engine
from model.processing.preprocessing import preprocess_image
from tests.support.servers import Server

NULL_ENGINE_CONNECTION_COUNT = 64


@dataclass(frozen=True)
class BenchmarkRunner:
    input_sets: dict[str, list[Path]]
    duration: int  # of the shortest runs, in seconds
    model_directory: Path

    @contextmanager
    def run_warm_server(
        self, config: ServerConfig, setting: WorkerSetting, cores: Sequence[int] | None = None
    ) -> Iterator[Server]:
        """Run a server, and yield it once all its workers are ready and warmed up."""
        with config.run_server(setting, self.model_directory, cores) as server:
            wait_until_drained(server, self.input_sets[inputs.SMALL][0])
            connection_count = setting.worker_count * max(2, setting.max_batch)
            self._measure_server(server, None, inputs.SMALL, connection_count, self.duration)
            yield server

    def compare_with_baseline(
        self,
        yolod: Server,
        yolod_result: SweepResult,
        baseline_config: ServerConfig,
        baseline_result: SweepResult,
    ) -> PairedRuns:
        """Repeat two sweep results, interleaved.

        The baseline runs twice as long, to reduce the error from its unfinished requests.
        """
        input_name = baseline_result.input_name
        with self.run_warm_server(baseline_config, baseline_result.setting) as baseline:
            measure_yolod = partial(self._measure_server, yolod, baseline, input_name)
            measure_baseline = partial(self._measure_server, baseline, yolod, input_name)
            return _measure_pair(
                baseline_config.name,
                input_name,
                partial(measure_yolod, yolod_result.connection_count, self.duration),
                partial(measure_baseline, baseline_result.connection_count, 2 * self.duration),
            )

    def measure_engine_throughput(
        self, yolod: Server, result: SweepResult, checkpoints: Sequence[Checkpoint]
    ) -> EngineThroughput:
        """Interleave the served `result` with the engine alone on each of three `checkpoints`."""

        def measure_served() -> float:
            return self._measure_server(
                yolod, None, result.input_name, result.connection_count, self.duration
            ).requests_per_second

        engine_measurements = map(self._create_engine_measurement, checkpoints)
        return EngineThroughput(*map(fmean, run_interleaved(measure_served, *engine_measurements)))

    def measure_host_overhead(self) -> Iterator[PairedRuns]:
        """Compare null-engine servers on one core, with wrk on another; then yolod on both."""
        cores = sorted(os.sched_getaffinity(0))[:2]
        first_core, second_core = cores[:1], cores[1:]
        runs = [
            (config, setting, first_core, second_core)
            for config in NULL_ENGINE_BASELINES
            for setting in config.settings
        ]
        runs.append((NULL_ENGINE_YOLOD, WorkerSetting(2), cores, cores))
        workload = inputs.SMALL, NULL_ENGINE_CONNECTION_COUNT, self.duration
        with self.run_warm_server(NULL_ENGINE_YOLOD, WorkerSetting(1), first_core) as yolod:
            for config, setting, server_cores, wrk_cores in runs:
                with self.run_warm_server(config, setting, server_cores) as baseline:
                    yield _measure_pair(
                        config.name,
                        inputs.SMALL,
                        partial(self._measure_server, yolod, baseline, *workload, second_core),
                        partial(self._measure_server, baseline, yolod, *workload, wrk_cores),
                    )

    def _measure_server(
        self,
        server: Server,
        idle_server: Server | None,
        input_name: str,
        connection_count: int,
        duration: int,
        wrk_cores: Sequence[int] | None = None,
    ) -> LoadResult:
        """Load `server` with `idle_server` suspended, since some baselines poll while idle."""
        idle_processes = idle_server.get_process_tree() if idle_server else []
        try:
            for process in idle_processes:
                process.suspend()
            image_paths = self.input_sets[input_name]
            result = run_load(server, image_paths, connection_count, duration, wrk_cores)
            wait_until_drained(server, self.input_sets[inputs.SMALL][0])
        finally:
            for process in idle_processes:
                process.resume()
        return result

    def _create_engine_measurement(self, checkpoint: Checkpoint) -> Callable[[], float]:
        """Return a function that measures the engine's images per second, with every slot busy."""
        engine = create_engine(checkpoint, "cpu", core_count=get_available_cpu_count())
        images_by_shape = defaultdict(list)
        for image_path in self.input_sets[inputs.SMALL]:
            pixels = preprocess_image(image_path.read_bytes(), checkpoint.config).pixels
            images_by_shape[pixels.shape].append(pixels)
        batches = [
            images[start : start + engine.max_batch]
            for images in images_by_shape.values()
            for start in range(0, len(images), engine.max_batch)
        ]

        def measure_throughput() -> float:
            with ThreadPoolExecutor(engine.slot_count) as executor:
                start_time, image_count = time.monotonic(), 0
                while time.monotonic() - start_time < self.duration:
                    image_count += sum(map(len, executor.map(engine.run, batches)))
                return image_count / (time.monotonic() - start_time)

        return measure_throughput


def _measure_pair(
    baseline_name: str,
    input_name: str,
    measure_yolod: Callable[[], LoadResult],
    measure_baseline: Callable[[], LoadResult],
) -> PairedRuns:
    results = run_interleaved(measure_yolod, measure_baseline)
    throughputs = ([round(run.requests_per_second, 1) for run in runs] for runs in results)
    print(f"{YOLOD} and {baseline_name}, {input_name}:", *throughputs, file=sys.stderr)
    return PairedRuns(baseline_name, input_name, *results)
