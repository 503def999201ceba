"""Real server processes on loopback, for tests and benchmarks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
YOLOD_COMMAND = (sys.executable, "-m", "service")


def wait_until[Value](condition: Callable[[], Value], timeout: float = 120) -> Value:
    """Poll until `condition` is true. A connection error counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except httpx.TransportError:
            pass
        time.sleep(0.02)
    raise TimeoutError(f"{condition} was not met in {timeout} s")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def build_taskset_prefix(cores: Sequence[int] | None) -> list[str]:
    """The command prefix that pins a process to `cores`."""
    return ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    http: httpx.Client
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def read_log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1]]

    def get_metric(self, name: str, **labels: str) -> float:
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def get_process_tree(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def get_worker_pids(self) -> list[int]:
        """The pids of the HTTP workers that have become ready, dead ones included."""
        return [entry["pid"] for entry in self.read_log() if entry["message"] == "ready"]

    def get_rss_mib(self) -> float:
        """The resident memory of the server and its workers."""
        return sum(process.memory_info().rss for process in self.get_process_tree()) / 2**20

    def wait_until_idle(self) -> None:
        """Wait until no process uses a third of a core. Some baselines poll even when idle."""

        def get_cpu_seconds() -> dict[int, float]:
            return {
                process.pid: sum(process.cpu_times()[:2]) for process in self.get_process_tree()
            }

        def is_idle() -> bool:
            before = get_cpu_seconds()
            time.sleep(0.15)
            return all(now - before.get(pid, 0) < 0.05 for pid, now in get_cpu_seconds().items())

        wait_until(is_idle)

    def kill(self) -> None:
        for process in self.get_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def run_server(
    command: Sequence[object], port: int, ready_path: str, **env: str
) -> Iterator[Server]:
    """Run `command` with the extra variables `env`, from when `ready_path` responds."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("YOLOD_")}
    with (
        tempfile.NamedTemporaryFile() as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=ROOT, env=inherited | env
        ) as process,
    ):
        server = Server(process, port, http, Path(log.name))

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"the server exited early:\n{server.log_path.read_text()}")
            return http.get(ready_path).is_success

        try:
            wait_until(is_ready, 300)
            yield server
        finally:
            processes = server.get_process_tree() if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            for member in processes:  # some baselines orphan their workers
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@contextmanager
def run_yolod(
    *flags: object, port: int = 0, program: Sequence[str] = YOLOD_COMMAND, **env: str
) -> Iterator[Server]:
    port = port or find_free_port()
    with run_server([*program, "serve", "--port", port, *flags], port, "/readyz", **env) as server:
        yield server
