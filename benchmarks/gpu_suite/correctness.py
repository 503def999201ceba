"""The CUDA tests, and the accuracy of GPU decoding."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_suite import targets
from benchmarks.gpu_suite.context import GPU_DECODER_VARIANT, SuiteContext
from tests.support.servers import ROOT, YOLOD_COMMAND

TEST_TIMEOUT = 150  # seconds


def run_cuda_tests(context: SuiteContext) -> None:
    """Run the tests marked `gpu`. Other files may import packages that a GPU host lacks."""
    paths = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    options = ["-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options, *map(str, sorted(paths))]
    subprocess.run(command, cwd=ROOT, check=True, timeout=TEST_TIMEOUT)
    context.print_row(f"CUDA tests: {'collected' if context.is_rehearsal else 'passed'}")


def compare_decoder_accuracy(context: SuiteContext, split_path: Path | None) -> None:
    """Run `yolod eval` on `split_path` with each decoder."""
    if split_path is None:
        context.add_warning("skipped mAP; pass a labeled split with --split")
        return

    def evaluate_decoder(decoder: str) -> float:
        json_path = context.directory / f"eval-{decoder}.json"
        flags = [*context.build_engine_flags(decoder), "--json-file", str(json_path)]
        command = [*YOLOD_COMMAND, "eval", str(split_path), *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return float(json.loads(json_path.read_text())["mean"]["ap"])

    with ThreadPoolExecutor() as executor:
        cpu_map, gpu_map = executor.map(evaluate_decoder, ("cpu", "gpu"))
    context.figures[GPU_DECODER_VARIANT][targets.MAP_DIFFERENCE] = abs(gpu_map - cpu_map)
    context.print_row(f"mAP: {gpu_map:.2f} with GPU decoding, {cpu_map:.2f} with CPU decoding")
