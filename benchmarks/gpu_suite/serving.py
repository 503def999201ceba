"""yolod alone: throughput, latency and memory."""

import subprocess

from benchmarks import inputs
from benchmarks.gpu_suite import targets
from benchmarks.gpu_suite.context import VARIANTS, SuiteContext, format_load
from model.errors import YolodError
from tests.support.servers import Server

DURATION_FACTOR = 3


def measure_default_model(context: SuiteContext) -> None:
    """Measure each variant with no other server running, which would distort its memory."""
    for variant in VARIANTS:
        with context.isolate_failure(f"yolod, {variant}"):
            _measure_variant(context, variant)


def measure_resnet50(context: SuiteContext, name_or_path: str) -> None:
    """Measure each variant's throughput on small images, unless the model cannot be loaded."""
    from model import checkpoint  # imports torch

    try:
        checkpoint.load(name_or_path)
    except (YolodError, ModuleNotFoundError) as error:
        context.add_warning(f"skipped resnet50; pass a complete file with --resnet50: {error}")
        return
    for variant in VARIANTS:
        name = f"yolod, {variant}, resnet50"
        flags = "--model", name_or_path
        with context.isolate_failure(name), context.run_variant(variant, *flags) as server:
            context.measure_load(server, inputs.SMALL)  # warm-up
            load = context.measure_load(server, inputs.SMALL, DURATION_FACTOR)
            context.figures[variant][targets.RESNET50_THROUGHPUT] = load.requests_per_second
            context.print_row(f"{name}, {inputs.SMALL}: {format_load(load)}")


def _measure_variant(context: SuiteContext, variant: str) -> None:
    figures, name = context.figures[variant], f"yolod, {variant}"
    initial_gpu_memory = _read_gpu_memory(context)
    with context.run_variant(variant) as server:
        info = server.http.get("/v1/model").json()
        context.print_row(
            "{0}: {engine} {precision} on {device}, {decoder} decoding".format(name, **info)
            + f", {len(server.get_process_tree())} processes"
        )
        context.measure_load(server, inputs.SMALL)  # warm-up
        load = context.measure_load(server, inputs.SMALL, connection_count=1)
        figures[targets.LATENCY] = load.p50_ms
        context.print_row(f"{name}, one connection: {format_load(load)}")
        for input_name in inputs.JPEG_NAMES:
            image_count, batch_count = _read_batch_totals(server)
            load = context.measure_load(server, input_name, DURATION_FACTOR)
            final_image_count, final_batch_count = _read_batch_totals(server)
            mean_batch = (final_image_count - image_count) / (final_batch_count - batch_count)
            gpu_memory = (_read_gpu_memory(context) - initial_gpu_memory) / 2**30
            host_memory = sum(p.memory_full_info().pss for p in server.get_process_tree()) / 2**30
            context.print_row(
                f"{name}, {input_name}: {format_load(load)}; mean batch {mean_batch:.1f}, "
                f"GPU memory {gpu_memory:.2f} GB, PSS {host_memory:.2f} GB"
            )
            if input_name == inputs.SMALL:
                figures[targets.THROUGHPUT] = load.requests_per_second
            memory = {targets.GPU_MEMORY: gpu_memory, targets.HOST_MEMORY: host_memory}
            figures |= {key: max(value, figures.get(key, 0)) for key, value in memory.items()}


def _read_batch_totals(server: Server) -> tuple[float, float]:
    return server.get_metric("yolod_batch_size_sum"), server.get_metric("yolod_batch_size_count")


def _read_gpu_memory(context: SuiteContext) -> int:
    """Return the bytes in use on all GPUs. NVML's per-process figures are absent in containers."""
    if context.is_rehearsal:
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command).split())) * 2**20
