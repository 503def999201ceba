"""Compare yolod with baseline servers on a CPU, under load from wrk. See docs/performance.md.

A sweep finds each server's fastest setting. Each ratio comes from paired runs at those settings.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import inputs, report
from benchmarks.baselines.models import CHECKPOINT_FILE, INPUT_SIDE, write_model_files
from benchmarks.load import run_load, wait_until_drained
from benchmarks.null_engine import record_candidates
from benchmarks.paired_runs import BenchmarkRunner
from benchmarks.results import PairedRuns, SweepResult, find_fastest
from benchmarks.server_configs import (
    EAGER_BASELINES,
    SHARED_ENGINE_BASELINE,
    TUNED_BASELINES,
    YOLOD,
    ServerConfig,
    WorkerSetting,
    build_server_configs,
)
from model import checkpoint
from model.cpu import get_available_cpu_count
from tests.support.servers import Server

LOW_CONCURRENCY = (1, 16)  # connection counts
HIGH_CONCURRENCY = 256
SUSTAINED_LOAD_SECONDS = 45  # long enough to show memory growth


def _run_sweep(runner: BenchmarkRunner, config: ServerConfig) -> list[SweepResult]:
    """Measure every setting; larger inputs run at high concurrency only with the fastest one."""
    results = []

    def measure_load(
        server: Server, setting: WorkerSetting, input_name: str, connection_count: int
    ) -> None:
        image_paths, duration = runner.input_sets[input_name], runner.duration
        if connection_count == HIGH_CONCURRENCY:
            # wrk reads no response until it has started every upload, which is slow for large ones.
            duration *= 5 if input_name == inputs.LARGE else 2
        wait_until_drained(server, image_paths[0])
        load = run_load(server, image_paths, connection_count, duration)
        results.append(SweepResult(config.name, input_name, connection_count, setting, load))
        print(
            f"{config.name} {tuple(setting)}, {input_name}, {connection_count} connections: "
            f"{load.requests_per_second:.1f}/s, p50 {load.p50_ms:.1f} ms",
            file=sys.stderr,
        )

    for setting in config.settings:
        with runner.run_warm_server(config, setting) as server:
            for input_name in runner.input_sets:
                for connection_count in LOW_CONCURRENCY:
                    measure_load(server, setting, input_name, connection_count)
            measure_load(server, setting, inputs.SMALL, HIGH_CONCURRENCY)
            server.kill()  # a slow server would take minutes to drain its backlog
    for input_name in runner.input_sets:
        if input_name != inputs.SMALL:
            setting = find_fastest(results, input_name, config.name).setting
            with config.run_server(setting, runner.model_directory) as server:
                measure_load(server, setting, input_name, HIGH_CONCURRENCY)
                server.kill()
    return results


def _measure_speedups(
    runner: BenchmarkRunner, configs: dict[str, ServerConfig], sweep: Sequence[SweepResult]
) -> str:
    """Run the paired comparisons at the fastest settings in `sweep`, and return the report."""
    results = [
        result
        for result in sweep
        if result.connection_count < HIGH_CONCURRENCY or not result.load.has_backlog
    ]
    sequential_results = [result for result in results if result.connection_count == 1]
    bundled = checkpoint.load("resnet18")
    checkpoints = [
        bundled,
        bundled.with_shapes([(INPUT_SIDE, INPUT_SIDE)]),
        checkpoint.load(runner.model_directory / CHECKPOINT_FILE),
    ]
    with runner.run_warm_server(configs[YOLOD], configs[YOLOD].settings[0]) as yolod:

        def compare_fastest(
            candidates: Sequence[SweepResult], input_name: str, *baseline_names: str
        ) -> PairedRuns:
            yolod_result = find_fastest(candidates, input_name, YOLOD)
            baseline_result = find_fastest(candidates, input_name, *baseline_names)
            return runner.compare_with_baseline(
                yolod, yolod_result, configs[baseline_result.server_name], baseline_result
            )

        groups = [EAGER_BASELINES, *([name] for name in TUNED_BASELINES), [SHARED_ENGINE_BASELINE]]
        throughput_pairs = [
            compare_fastest(results, input_name, *group)
            for input_name in runner.input_sets
            for group in groups
        ]
        latency_pairs = [
            compare_fastest(sequential_results, inputs.SMALL, name) for name in TUNED_BASELINES
        ]
        engine_throughput = runner.measure_engine_throughput(
            yolod, find_fastest(results, inputs.SMALL, YOLOD), checkpoints
        )
    return report.format_speedups(throughput_pairs, latency_pairs, engine_throughput)


def _measure_sustained_load(runner: BenchmarkRunner, config: ServerConfig) -> str:
    with runner.run_warm_server(config, config.settings[0]) as server:
        image_paths = runner.input_sets[inputs.LARGE]
        load = run_load(server, image_paths, HIGH_CONCURRENCY, SUSTAINED_LOAD_SECONDS)
    return report.format_sustained_load(load, SUSTAINED_LOAD_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs of about 500x375")
    parser.add_argument("--seconds", type=int, default=2, help="duration of the shortest runs")
    parser.add_argument("--inputs", nargs="+", choices=inputs.NAMES, default=inputs.NAMES)
    parser.add_argument("--plot", type=Path, help="output path for the throughput plot")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        input_sets = {
            name: inputs.create_input_set(name, args.image_directory, directory)
            for name in dict.fromkeys([inputs.SMALL, *args.inputs])
        }
        write_model_files(directory)
        record_candidates(input_sets[inputs.SMALL], directory)
        runner = BenchmarkRunner(input_sets, args.seconds, directory)
        print(report.format_environment(input_sets))
        configs = {
            config.name: config for config in build_server_configs(get_available_cpu_count())
        }
        sweep = [result for config in configs.values() for result in _run_sweep(runner, config)]
        print(report.format_sweep(sweep), end="\n\n", flush=True)
        if args.plot:
            report.plot_throughput(sweep, args.plot)
        print(_measure_speedups(runner, configs, sweep), flush=True)
        if inputs.LARGE in input_sets:
            print(_measure_sustained_load(runner, configs[YOLOD]))
        print("", report.format_host_overhead(list(runner.measure_host_overhead())), sep="\n")


if __name__ == "__main__":
    main()
