"""yolod against LitServe and mosec: a sweep of their settings, then interleaved runs."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean

from benchmarks import inputs
from benchmarks.gpu_suite import targets
from benchmarks.gpu_suite.context import CONNECTION_COUNTS, VARIANTS, SuiteContext, format_load
from benchmarks.interleaving import run_interleaved
from benchmarks.load import LoadResult
from benchmarks.server_configs import ServerConfig, WorkerSetting
from model.cpu import get_available_cpu_count
from tests.support.servers import Server

# The estimated duration of the interleaved runs at all sizes, in units of the shortest run.
PAIRED_RUN_UNITS = 45
MIN_REPEAT_FRACTION = 0.75  # of a baseline's rate in the sweep


@dataclass(frozen=True)
class Baseline:
    """A running baseline. It is suspended between runs, since some poll while idle."""

    name: str
    setting: WorkerSetting
    server: Server

    def measure_load(
        self, context: SuiteContext, input_name: str, duration_factor: int = 1
    ) -> LoadResult:
        batch_capacity = self.setting.worker_count * self.setting.max_batch
        connection_count = max(CONNECTION_COUNTS[input_name], batch_capacity)
        with self._resume_processes():
            return context.measure_load(self.server, input_name, duration_factor, connection_count)

    @contextmanager
    def _resume_processes(self) -> Iterator[None]:
        processes = self.server.get_process_tree()
        for process in processes:
            process.resume()
        try:
            yield
        finally:
            for process in processes:
                process.suspend()


def build_sweep(decoder: str, core_count: int) -> list[tuple[str, WorkerSetting]]:
    """Return each (framework, setting) to try with `decoder`, in descending order of priority."""
    most, half, quarter = (max(1, n) for n in (core_count - 2, core_count // 2, core_count // 4))
    if decoder == "cpu":  # small batches spread large images evenly over the cores
        return [
            ("mosec", WorkerSetting(quarter, 32, most)),
            ("litserve", WorkerSetting(most, 8)),
            ("mosec", WorkerSetting(core_count, 8)),
            ("litserve", WorkerSetting(half, 32)),
        ]
    return [  # the workers' CUDA contexts take turns on the GPU, so fewer may be faster
        ("mosec", WorkerSetting(quarter, 32)),
        ("litserve", WorkerSetting(quarter, 32)),
        ("mosec", WorkerSetting(half, 16)),
        ("litserve", WorkerSetting(half, 16)),
    ]


def compare_with_baselines(context: SuiteContext, decoder: str, time_fraction: float) -> None:
    """Compare each variant with the fastest baseline that decodes on `decoder`, at each size.

    The sweep tries each framework once. It continues while the section is expected to finish
    within `time_fraction` of the remaining time.
    """
    deadline = time.monotonic() + time_fraction * context.get_remaining_time()
    sweep_deadline = deadline - PAIRED_RUN_UNITS * context.duration
    _start_shared_servers(context)
    sweep = build_sweep(decoder, get_available_cpu_count())
    if context.is_rehearsal:
        sweep = [
            (name, WorkerSetting(1, 2, min(1, s.decode_worker_count))) for name, s in sweep[:2]
        ]
    fastest: dict[str, tuple[float, Baseline]] = {}  # by input name
    tried_frameworks, setting_duration = set(), 0.0
    with ExitStack() as stack:
        for framework, setting in sweep:
            name = f"{framework}, {decoder.upper()} decoding, {_format_setting(setting)}"
            start_time = time.monotonic()
            if framework in tried_frameworks and start_time + setting_duration > sweep_deadline:
                context.add_warning(f"skipped {name}, to finish within --time-limit")
                continue
            tried_frameworks.add(framework)
            with context.isolate_failure(name):
                config = ServerConfig(name, framework, f"{decoder}-decoding", [setting])
                server = stack.enter_context(
                    config.run_server(setting, context.directory, device=context.device)
                )
                stack.callback(server.kill)  # a suspended process does not handle SIGTERM
                _measure_setting(context, Baseline(name, setting, server), fastest)
            setting_duration = time.monotonic() - start_time
        for input_name, (sweep_rate, baseline) in fastest.items():
            with context.isolate_failure(f"yolod against {baseline.name}, {input_name}"):
                _measure_speedups(context, baseline, decoder, input_name, sweep_rate)


def _format_setting(setting: WorkerSetting) -> str:
    text = f"{setting.worker_count} workers, batches of {setting.max_batch}"
    if setting.decode_worker_count:
        text += f", {setting.decode_worker_count} decoding workers"
    return text


def _start_shared_servers(context: SuiteContext) -> None:
    def start_variant(variant: str) -> None:
        with context.isolate_failure(f"starting yolod, {variant}"):
            server = context.exit_stack.enter_context(context.run_variant(variant))
            for input_name in inputs.JPEG_NAMES:  # warm-up
                context.measure_load(server, input_name)
            context.shared_servers[variant] = server

    if not context.shared_servers:
        for input_name in inputs.JPEG_NAMES:  # before the threads, which would both generate it
            context.get_input_set(input_name)
        with ThreadPoolExecutor() as executor:
            executor.map(start_variant, VARIANTS)


def _measure_setting(
    context: SuiteContext, baseline: Baseline, fastest: dict[str, tuple[float, Baseline]]
) -> None:
    """Update `fastest` with `baseline`, and stop the baselines that then lead at no size."""
    baselines = [baseline, *(leader for _, leader in fastest.values())]
    try:
        baseline.measure_load(context, inputs.SMALL)  # warm-up
        for input_name in inputs.JPEG_NAMES:
            # The first large images also allocate memory, which a longer run amortizes.
            load = baseline.measure_load(context, input_name, 1 + (input_name == inputs.LARGE))
            context.print_row(f"{baseline.name}, {input_name}: {format_load(load)}")
            if input_name not in fastest or load.requests_per_second > fastest[input_name][0]:
                fastest[input_name] = load.requests_per_second, baseline
    finally:
        for other in baselines:
            if all(other is not leader for _, leader in fastest.values()):
                other.server.kill()


def _measure_speedups(
    context: SuiteContext, baseline: Baseline, decoder: str, input_name: str, sweep_rate: float
) -> None:
    """The baseline runs twice as long, to reduce the error from its unfinished requests."""
    servers = context.shared_servers

    def measure_variants() -> list[LoadResult]:
        return [context.measure_load(server, input_name) for server in servers.values()]

    yolod_rounds, baseline_rounds = run_interleaved(
        measure_variants,
        lambda: [baseline.measure_load(context, input_name, 2)],
        round_count=1 if context.is_rehearsal else 2,
    )
    baseline_rate = fmean(load.requests_per_second for (load,) in baseline_rounds)
    if baseline_rate < MIN_REPEAT_FRACTION * sweep_rate:
        context.add_warning(
            f"the ratio on {input_name} is unreliable: {baseline.name} fell from "
            f"{sweep_rate:,.0f} requests/s in the sweep to {baseline_rate:,.0f}"
        )
    for variant, loads in zip(servers, zip(*yolod_rounds, strict=True), strict=True):
        rate = fmean(load.requests_per_second for load in loads)
        context.figures[variant][targets.SPEEDUPS[decoder][input_name]] = rate / baseline_rate
        context.print_row(
            f"{input_name}: {rate / baseline_rate:.2f}x, {rate:,.0f} requests/s (yolod, {variant}) "
            f"against {baseline_rate:,.0f} ({baseline.name})"
        )
