"""Compare yolod with Ultralytics behind FastAPI on one ONNX model. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import onnx

from benchmarks import inputs
from benchmarks.baselines import ultralytics_server
from benchmarks.interleaving import run_interleaved
from benchmarks.load import ROUTE, run_load, wait_until_drained
from benchmarks.tables import Target, format_table, format_targets
from model.cpu import get_available_cpu_count
from model.types import PostprocessParams
from tests.support.servers import (
    ROOT,
    YOLOD_COMMAND,
    Server,
    find_free_port,
    run_server,
    run_yolod,
    wait_until,
)

ONNX_RUNTIME, OPENVINO = "Ultralytics, ONNX Runtime", "Ultralytics, OpenVINO"
TARGETS = {
    ONNX_RUNTIME: Target("against its default runtime, ONNX Runtime", "at least", 2, "{:.2f}x"),
    OPENVINO: Target("against its OpenVINO export", "at least", 1, "{:.2f}x"),
}
CONNECTIONS_PER_CORE = 6  # the kernel hashes connections to workers, and each must get some
CALIBRATION_IMAGE_COUNT = 32
CHECK_IMAGE_COUNT = 8  # these warm each server up, and their detections are counted
VERSION_SCRIPT = """
from importlib.metadata import version
print(*(f"{name} {version(name)}" for name in ("ultralytics", "onnxruntime", "openvino")), sep=", ")
"""

Throughputs = Mapping[str, Sequence[float]]  # by server name: the requests per second of each run


def export_openvino(onnx_path: Path, directory: Path) -> Path:
    """Write under `directory` what Ultralytics' float32 OpenVINO export has; return its path."""
    import openvino as ov  # after `model`, which disables its telemetry

    export_directory = directory / "model_openvino_model"  # the suffix selects the runtime
    export_directory.mkdir()
    graph = ov.convert_model(onnx_path)
    ov.save_model(graph, export_directory / "model.xml", compress_to_fp16=False)
    metadata = {entry.key: entry.value for entry in onnx.load(onnx_path).metadata_props}
    (export_directory / "metadata.yaml").write_text(json.dumps(metadata, ensure_ascii=False))
    return export_directory


def _import_models(
    onnx_path: Path, image_paths: Sequence[Path], directory: Path
) -> dict[str, Path]:
    """Run `yolod import` without and with calibration. Return the model paths by server name."""
    calibration_directory = directory / "calibration"
    calibration_directory.mkdir()
    for image_path in image_paths[:CALIBRATION_IMAGE_COUNT]:
        (calibration_directory / image_path.name).write_bytes(image_path.read_bytes())
    flags_by_name = {"yolod": [], "yolod, calibrated": ["--calibrate", str(calibration_directory)]}
    model_paths = {}
    for index, (name, flags) in enumerate(flags_by_name.items()):
        model_paths[name] = directory / f"{index}.safetensors"
        command = [*YOLOD_COMMAND, "import", str(onnx_path), "--out", str(model_paths[name])]
        subprocess.run([*command, *flags], cwd=ROOT, check=True)
    return model_paths


@contextmanager
def _run_ultralytics(python: Path, model_path: Path, worker_count: int) -> Iterator[Server]:
    """Run Ultralytics with yolod's default thresholds, and yield it once every worker is ready."""
    params, port = PostprocessParams(), find_free_port()
    options = {"conf": params.confidence, "iou": params.iou, "max_det": params.max_detections}
    with tempfile.TemporaryDirectory() as config_directory:
        arguments = [model_path, config_directory, port, ROUTE, worker_count, json.dumps(options)]
        command = [python, "-m", ultralytics_server.__name__, *arguments]
        with run_server(command, port, "/docs") as server:
            read_log = server.log_path.read_text
            wait_until(lambda: read_log().count(ultralytics_server.READY_MESSAGE) == worker_count)
            yield server


def _count_detections(server: Server, image_paths: Sequence[Path]) -> int:
    headers = {"Content-Type": "application/octet-stream"}
    responses = (
        server.http.post(ROUTE, content=path.read_bytes(), headers=headers) for path in image_paths
    )
    return sum(len(response.raise_for_status().json()["detections"]) for response in responses)


def _measure_throughput(
    name: str, server: Server, image_paths: Sequence[Path], duration: int
) -> float:
    load = run_load(server, image_paths, CONNECTIONS_PER_CORE * get_available_cpu_count(), duration)
    if load.failure_count:
        raise SystemExit(f"{name}: {load.failure_count} requests failed")
    wait_until_drained(server, image_paths[0])
    print(f"{name}: {load.requests_per_second:.1f} requests/s", file=sys.stderr)
    return load.requests_per_second


def format_speedups(throughputs: Throughputs, yolod_names: Sequence[str]) -> str:
    """Tabulate the ratio of each of `yolod_names` to each runtime's fastest worker count."""
    means = {name: fmean(runs) for name, runs in throughputs.items()}
    baselines = {
        target: max(mean for name, mean in means.items() if name.startswith(runtime))
        for runtime, target in TARGETS.items()
    }
    columns = {
        name: {target: means[name] / baseline for target, baseline in baselines.items()}
        for name in yolod_names
    }
    return format_targets(TARGETS.values(), columns)


def _compare_servers(
    yolod_servers: Mapping[str, Server],
    baseline_servers: Mapping[str, Server],
    image_paths: Sequence[Path],
    duration: int,
) -> str:
    """Interleave runs of `duration` seconds on all the servers, and return the report."""
    servers = {**yolod_servers, **baseline_servers}
    detection_counts = {
        name: _count_detections(server, image_paths[:CHECK_IMAGE_COUNT])
        for name, server in servers.items()
    }
    measurements = (
        partial(_measure_throughput, name, server, image_paths, duration)
        for name, server in servers.items()
    )
    throughputs = dict(zip(servers, run_interleaved(*measurements), strict=True))
    rows = [
        [name, f"{fmean(runs):.1f}", f"{min(runs):.1f} to {max(runs):.1f}", detection_counts[name]]
        for name, runs in throughputs.items()
    ]
    headers = ["Server", "Requests/s", "Range", f"Detections in {CHECK_IMAGE_COUNT} images"]
    return f"{format_table(headers, rows)}\n\n{format_speedups(throughputs, list(yolod_servers))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs of about 500x375")
    parser.add_argument(
        "model", type=Path, help="an ONNX detection model that Ultralytics exported"
    )
    parser.add_argument(
        "--baseline-python",
        type=Path,
        required=True,
        help="the path of an interpreter with ultralytics, onnxruntime, openvino, fastapi, uvicorn",
    )
    parser.add_argument("--seconds", type=int, default=3, help="duration of each run")
    args = parser.parse_args()
    onnx_path, python = args.model.absolute(), args.baseline_python.absolute()
    for path in onnx_path, python:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    core_count = get_available_cpu_count()
    versions = subprocess.check_output([python, "-c", VERSION_SCRIPT], text=True)
    print(f"{onnx_path.name}, {core_count} cores, {versions}", flush=True)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        image_paths = inputs.create_input_set(inputs.SMALL, args.image_directory, directory)
        yolod_servers = {}
        for name, model_path in _import_models(onnx_path, image_paths, directory).items():
            server = stack.enter_context(run_yolod("--model", model_path, "--device", "cpu"))
            yolod_servers[f"{name} ({server.http.get('/v1/model').json()['precision']})"] = server
        baseline_paths = {ONNX_RUNTIME: onnx_path, OPENVINO: export_openvino(onnx_path, directory)}
        baseline_servers = {
            f"{runtime}, workers={worker_count}": stack.enter_context(
                _run_ultralytics(python, model_path, worker_count)
            )
            for runtime, model_path in baseline_paths.items()
            for worker_count in sorted({1, core_count})
        }
        print(_compare_servers(yolod_servers, baseline_servers, image_paths, args.seconds))


if __name__ == "__main__":
    main()
