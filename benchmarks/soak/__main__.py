"""Overload a server beside misbehaving clients, and compare the figures with their targets.

The server runs on loopback, with its log on a pipe that nobody reads. The load is open-loop:
requests arrive at a fixed rate. Needs wrk, to measure the capacity first.
"""

import argparse
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvloop

from benchmarks.load import run_load
from benchmarks.soak.phases import Check, SoakTest
from tests.support.servers import YOLOD_COMMAND, Server, run_yolod

SHUTDOWN_TIMEOUT = 10  # seconds


@contextmanager
def run_yolod_with_stalled_log(*flags: object) -> Iterator[Server]:
    """Run a server whose standard error is a pipe that is read only if the block fails."""
    with tempfile.TemporaryDirectory() as directory:
        pipe_path = Path(directory, "stderr")
        os.mkfifo(pipe_path)
        program = ("sh", "-c", 'exec "$@" 2>"$0"', str(pipe_path), *YOLOD_COMMAND)
        with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            try:
                with run_yolod(*flags, program=program) as server:
                    yield server
            except Exception as error:
                error.add_note(f"the server's log starts with {pipe.read(2000)!r}")
                raise


def check_shutdown(server: Server) -> Check:
    """Send SIGTERM to `server`, whose log is stalled, and wait for its exit."""
    dropped_count = server.get_metric("yolod_log_lines_dropped_total")
    start_time = time.monotonic()
    server.process.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.process.wait(SHUTDOWN_TIMEOUT)
    return Check(
        server.process.returncode == 0,
        f"{dropped_count:.0f} log lines dropped; exit code {server.process.returncode} "
        f"{time.monotonic() - start_time:.1f} s after SIGTERM",
        f"0 within {SHUTDOWN_TIMEOUT} s",
    )


def report_checks(title: str, checks: list[Check]) -> bool:
    """Print `checks` under `title`, and return whether all passed."""
    print(title)
    for passed, figure, target in checks:
        print(f"  {'ok' if passed else 'FAILED':6} {figure} (target: {target})", flush=True)
    return all(check.passed for check in checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEGs")
    parser.add_argument(
        "--seconds",
        type=float,
        default=300,
        help="duration of the overload with faults; each other phase takes a fifth of it",
    )
    parser.add_argument(
        "--overload", type=float, default=10, help="request rate as a multiple of capacity"
    )
    parser.add_argument("--workers", default="auto", help="the server's --workers")
    args = parser.parse_args()
    image_paths = sorted(args.image_directory.glob("*.jpg"))[:200]
    if not image_paths:
        parser.error(f"{args.image_directory} has no .jpg file")
    duration, short_duration, overload = args.seconds, args.seconds / 5, args.overload

    with run_yolod_with_stalled_log("--workers", args.workers) as server:
        _, descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_limit, descriptor_limit))
        capacity = run_load(server, image_paths, 16, int(duration / 10) + 1).requests_per_second
        print(f"Capacity: {capacity:.1f} requests/s")
        soak = SoakTest(server, [path.read_bytes() for path in image_paths], capacity)
        uvloop.run(soak.record_expected_responses())
        gc.freeze()  # so that this process's GC pauses are not measured as server latency
        results = [
            report_checks(
                f"Overload for {short_duration:g} s",
                uvloop.run(soak.run_overload(overload, short_duration)),
            ),
            report_checks(
                f"Overload with faults for {duration:g} s",
                uvloop.run(soak.run_overload_with_faults(overload, duration)),
            ),
            report_checks(
                f"Half capacity beside 75-megapixel PNGs for {short_duration:g} s",
                uvloop.run(soak.run_beside_large_pngs(short_duration)),
            ),
            report_checks("Stalled log", [check_shutdown(server)]),
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
