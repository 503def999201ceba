"""Measure the latency of each route and command, sequentially, on small and large images."""

import argparse
import base64
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from benchmarks import inputs
from benchmarks.tables import format_table
from tests.support.servers import YOLOD_COMMAND, Server, run_yolod

REQUEST_COUNT = 11  # per route and input set


def _create_request_builders(http: httpx.Client) -> dict[str, Callable[[bytes], httpx.Request]]:
    def post_raw(path: str) -> Callable[[bytes], httpx.Request]:
        return lambda data: http.build_request("POST", path, content=data)

    def post_multipart(path: str, file_count: int = 1) -> Callable[[bytes], httpx.Request]:
        return lambda data: http.build_request("POST", path, files=[("image", data)] * file_count)

    def post_base64(data: bytes) -> httpx.Request:
        return post_raw("/v1/detect")(
            json.dumps({"image": base64.b64encode(data).decode()}).encode()
        )

    return {
        "`/v1/detect`, raw": post_raw("/v1/detect"),
        "multipart": post_multipart("/v1/detect"),
        "base64": post_base64,
        "`confidence=0`": post_raw("/v1/detect?confidence=0"),
        "`tiles=2`": post_raw("/v1/detect?tiles=2"),
        "`tiles=6`": post_raw("/v1/detect?tiles=6"),
        "`roi=0,0,300,200`": post_raw("/v1/detect?roi=0,0,300,200"),
        "`/v1/detect/batch`, 8 files": post_multipart("/v1/detect/batch", 8),
        "`/v1/annotate`": post_raw("/v1/annotate"),
        "DeepStack": post_multipart("/v1/vision/detection"),
        "Hugging Face": post_raw("/hf/object-detection"),
    }


def _measure_routes(server: Server, input_sets: dict[str, list[Path]]) -> str:
    def measure_median(
        build_request: Callable[[bytes], httpx.Request], files: Sequence[Path]
    ) -> str:
        requests = [build_request(file.read_bytes()) for file in files[:REQUEST_COUNT]]
        responses = (server.http.send(request).raise_for_status() for request in requests)
        latencies = [response.elapsed.total_seconds() for response in responses]
        return f"{statistics.median(latencies) * 1e3:.0f}"

    rows = [
        [name, *(measure_median(build_request, files) for files in input_sets.values())]
        for name, build_request in _create_request_builders(server.http).items()
    ]
    return format_table(["Median, ms", *input_sets], rows)


def _measure_detect_command(paths: Sequence[Path]) -> float:
    """Return images per second between the first and last output lines, excluding start-up."""
    with subprocess.Popen([*YOLOD_COMMAND, "detect", *paths], stdout=subprocess.PIPE) as process:
        timestamps = [time.monotonic() for _ in process.stdout or ()]
    return (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs of about 500x375")
    image_directory = parser.parse_args().image_directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_sets = {
            name: inputs.create_input_set(name, image_directory, Path(temporary_directory))
            for name in inputs.NAMES
        }
        start_time = time.monotonic()
        with run_yolod() as server:
            startup_time = time.monotonic() - start_time
            print(f"Ready in {startup_time:.1f} s, using {server.get_rss_mib():.0f} MB\n")
            print(_measure_routes(server, input_sets), end="\n\n")
        throughputs = [f"{_measure_detect_command(files * 6):.0f}" for files in input_sets.values()]
        print(
            format_table(["Images/s", *input_sets], [["`yolod detect`", *throughputs]]), end="\n\n"
        )
    start_time = time.monotonic()
    subprocess.run([*YOLOD_COMMAND, "--help"], check=True, capture_output=True)
    print(f"`yolod --help`: {time.monotonic() - start_time:.2f} s")


if __name__ == "__main__":
    main()
