"""Formatting benchmark results as Markdown tables and a plot."""

import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks import inputs
from benchmarks.load import LoadResult
from benchmarks.results import (
    EngineThroughput,
    PairedRuns,
    SweepResult,
    find_fastest,
    find_lowest_speedup,
)
from benchmarks.server_configs import (
    EAGER_BASELINES,
    SHARED_ENGINE_BASELINE,
    TUNED_BASELINES,
    YOLOD,
)
from benchmarks.tables import format_table
from model.cpu import get_available_cpu_count


def format_environment(input_sets: Mapping[str, Sequence[Path]]) -> str:
    """Describe the hardware, the library versions and the size of each input set."""
    details = [f"{get_available_cpu_count()} cores"]
    details += re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    packages = ["torch", "litserve", "mosec", "pillow", "openvino"]
    details += [f"{package} {metadata.version(package)}" for package in packages]
    sizes = [
        f"{name}: {len(paths)} files of {fmean(path.stat().st_size for path in paths) / 1e3:.0f} kB"
        for name, paths in input_sets.items()
    ]
    return f"{', '.join(details)}\n{'; '.join(sizes)}\n"


def format_sweep(results: Sequence[SweepResult]) -> str:
    """Tabulate the fastest setting for each input set, server and connection count."""
    connection_counts = sorted({result.connection_count for result in results})
    columns = [
        [result for result in results if result.connection_count == count]
        for count in connection_counts
    ]
    rows = []
    for input_name in dict.fromkeys(result.input_name for result in results):
        for server_name in dict.fromkeys(result.server_name for result in results):
            fastest = [find_fastest(column, input_name, server_name) for column in columns]
            rows.append([input_name, server_name, *map(_format_sweep_cell, fastest)])
    headers = [
        "1 connection" if count == 1 else f"{count} connections" for count in connection_counts
    ]
    return format_table(["Input", "Server", *headers], rows)


def _format_sweep_cell(result: SweepResult) -> str:
    load, setting = result.load, result.setting
    decimals = 1 if load.p50_ms < 100 else 0
    # wrk times only completed requests, which understates latency when there is a backlog.
    latency = (
        "backlog" if load.has_backlog else f"{load.p50_ms:.{decimals}f} / {load.p99_ms:.0f} ms"
    )
    parts = [f"**{load.requests_per_second:.1f}**", latency, f"{max(load.rss_mib):.0f} MB"]
    if setting.max_batch:
        parts.append(f"{setting.worker_count}x{setting.max_batch}")
    if load.failure_count:
        parts.append(f"{load.failure_count} failed")
    return ", ".join(parts)


def _format_speedup(pair: PairedRuns) -> str:
    yolod_mean, baseline_mean = pair.compute_means()
    return f"**{pair.compute_ratio():.2f}x**, {yolod_mean:.1f} / {baseline_mean:.1f}"


def format_speedups(
    throughput_pairs: Sequence[PairedRuns],
    latency_pairs: Sequence[PairedRuns],
    engine: EngineThroughput,
) -> str:
    """Compare yolod with the fastest baseline of each group, and with its own engine."""
    input_names = list(dict.fromkeys(pair.input_name for pair in throughput_pairs))
    groups = {
        "eager": EAGER_BASELINES,
        "tuned": TUNED_BASELINES,
        "with our engine": (SHARED_ENGINE_BASELINE,),
    }
    rows = []
    for title, baselines in groups.items():
        pairs = [find_lowest_speedup(throughput_pairs, name, *baselines) for name in input_names]
        rows.append([title, *map(_format_speedup, pairs)])
    mean_speedup = geometric_mean(
        find_lowest_speedup(throughput_pairs, name, *TUNED_BASELINES).compute_ratio()
        for name in input_names
        if name in inputs.JPEG_NAMES
    )
    latency_pair = max(latency_pairs, key=lambda pair: pair.compute_ratio("p50_ms"))
    yolod_p50, baseline_p50 = latency_pair.compute_means("p50_ms")
    return (
        f"{format_table(['yolod / fastest baseline', *input_names], rows)}\n\n"
        f"Geometric mean against the tuned baseline, over the JPEG sizes: {mean_speedup:.2f}x\n"
        f"Engine alone: {engine.engine_only:.1f} images/s, of which {engine.served:.1f} "
        f"({engine.served / engine.engine_only:.1%}) are served; {engine.baseline_input:.1f} at "
        f"448x448, and {engine.baseline_network:.1f} with the baselines' network\n"
        f"p50 at one connection: {yolod_p50:.1f} ms, {yolod_p50 / baseline_p50:.2f}x the tuned "
        f"baseline's {baseline_p50:.1f}"
    )


def format_sustained_load(load: LoadResult, duration: int) -> str:
    peaks = [f"{part.max():.0f}" for part in np.array_split(load.rss_mib, 3)]
    return (
        f"{inputs.LARGE} images at high concurrency for {duration} s: "
        f"{load.requests_per_second:.1f}/s, {load.failure_count} failed; "
        f"peak memory in each third {', '.join(peaks)} MB"
    )


def format_host_overhead(pairs: Sequence[PairedRuns]) -> str:
    """Tabulate null-engine `pairs`. The last one's baseline is yolod with two workers."""
    *baseline_pairs, scaling_pair = pairs
    rows = [
        [name, _format_speedup(find_lowest_speedup(baseline_pairs, inputs.SMALL, name))]
        for name in dict.fromkeys(pair.baseline_name for pair in baseline_pairs)
    ]
    one_worker, two_workers = scaling_pair.compute_means()
    scaling = two_workers / one_worker
    wrk_cores = scaling_pair.compute_means("load_generator_cores")[1]
    return (
        f"{format_table(['Null engine, one core', 'yolod / baseline'], rows)}\n\n"
        f"Two workers on two cores: {two_workers:.0f}/s, {scaling:.2f}x one worker's "
        f"{one_worker:.0f}; {scaling * 2 / (2 - wrk_cores):.2f}x "
        f"excluding wrk's {wrk_cores:.2f} cores"
    )


def plot_throughput(results: Sequence[SweepResult], path: Path) -> None:
    """Save to `path` a bar chart of each server's highest throughput on each input set."""
    input_names = list(dict.fromkeys(result.input_name for result in results))
    server_names = list(dict.fromkeys(result.server_name for result in results))
    colors = ["#3d5afe" if name == YOLOD else "#9aa3b2" for name in server_names]
    figure = Figure((2 + 2.3 * len(input_names), 2.7), layout="constrained")
    panels = figure.subplots(1, len(input_names), sharex=True, sharey=True, squeeze=False)[0]
    for axes, input_name in zip(panels, input_names, strict=True):
        throughputs = [
            find_fastest(results, input_name, name).load.requests_per_second
            for name in server_names
        ]
        axes.bar_label(axes.barh(server_names, throughputs, color=colors), fmt="%.0f", padding=3)
        axes.set(title=input_name, xlabel="requests/s")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
