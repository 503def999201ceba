"""Run the CUDA tests and the server comparison on a GPU host, and print the table of targets."""

import argparse
import signal
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.gpu_suite import comparison, correctness, serving, targets
from benchmarks.gpu_suite.context import VARIANTS, SuiteContext
from benchmarks.tables import format_targets
from model.cpu import get_available_cpu_count
from model.engines.devices import get_gpu_count

SECTIONS = ("yolod", "tests", "accuracy", "resnet50", "cpu-baselines", "gpu-baselines")


def _resolve_path(text: str) -> Path:
    return Path(text).absolute()  # servers run in the project's root


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/gpu", description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs of about 500x375")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--split", type=Path, help="labeled data for `yolod eval`")
    parser.add_argument("--resnet50", type=_resolve_path, help="a model file with its backbone")
    parser.add_argument("--seconds", type=int, default=1, help="duration of the shortest runs")
    parser.add_argument("--time-limit", type=int, default=465, help="seconds for the whole run")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on a CPU; the figures are meaningless"
    )
    return parser.parse_args()


def _run_sections(context: SuiteContext, args: argparse.Namespace) -> None:
    compare = partial(comparison.compare_with_baselines, context)
    sections = {
        "yolod": partial(serving.measure_default_model, context),
        "tests": partial(correctness.run_cuda_tests, context),
        "accuracy": partial(correctness.compare_decoder_accuracy, context, args.split),
        "resnet50": partial(serving.measure_resnet50, context, str(args.resnet50 or "resnet50")),
        "cpu-baselines": partial(compare, "cpu", 0.6 if "gpu-baselines" in args.sections else 1),
        "gpu-baselines": partial(compare, "gpu", 1),
    }
    for name in SECTIONS:
        if name in args.sections:
            with context.isolate_failure(name):
                sections[name]()


def main() -> None:
    args = _parse_arguments()
    if not args.rehearse and not get_gpu_count():
        sys.exit("no GPU is visible; --rehearse runs on a CPU")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = SuiteContext(
            args.image_directory, directory, args.seconds, args.time_limit, args.rehearse, stack
        )
        context.print_row(f"{get_available_cpu_count()} cores, {get_gpu_count()} GPUs")
        for signal_number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(signal_number, signal.default_int_handler)
        signal.alarm(args.time_limit)
        try:
            _run_sections(context, args)
        except KeyboardInterrupt:
            context.failures.append("interrupted")
            context.add_warning(f"FAILED: interrupted, or over --time-limit {args.time_limit}")
        signal.alarm(0)
        if args.rehearse:
            context.warnings.append("This was a rehearsal on a CPU: the figures are meaningless.")
        columns = {variant: context.figures[variant] for variant in VARIANTS}
        print("", format_targets(targets.ALL, columns), "", *context.warnings, sep="\n", flush=True)
    sys.exit(bool(context.failures))


if __name__ == "__main__":
    main()
