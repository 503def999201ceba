"""How many processes the server has, on which devices, and the files through which they meet."""

import json
import multiprocessing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from model.cpu import get_available_cpu_count
from model.errors import YolodError
from service.settings import ServeSettings

MAX_WORKERS_PER_GPU = 16
WORKER_CORE_FRACTION = 0.75  # the remaining cores launch GPU work and run the network stack


@dataclass(frozen=True)
class Topology:
    worker_count: int
    gpu_uuids: dict[str, str]  # by device; empty on a CPU
    runtime_directory: Path

    @property
    def devices(self) -> list[str]:
        return list(self.gpu_uuids) or ["cpu"]

    @property
    def has_engine_processes(self) -> bool:
        """False if the only worker runs a CPU engine itself."""
        return self.worker_count > 1 or bool(self.gpu_uuids)

    def get_engine_socket_paths(self) -> list[Path]:
        """Return the Unix socket of each of `devices`."""
        return [self.runtime_directory / f"engine-{n}.sock" for n in range(len(self.devices))]

    def write_pid(self, process_name: str, pid: int) -> None:
        """Publish `pid` to `read_pids`, atomically."""
        temporary_path = self.runtime_directory / f"{process_name}.new"
        temporary_path.write_text(str(pid))
        temporary_path.replace(temporary_path.with_suffix(".pid"))

    def read_pids(self) -> dict[str, int]:
        """Return the pid of each child process, by name."""
        return {path.stem: int(path.read_text()) for path in self.runtime_directory.glob("*.pid")}


def choose_worker_count(gpu_count: int, core_count: int) -> int:
    """Return the number of HTTP workers for `--workers auto`."""
    return max(1, min(int(core_count * WORKER_CORE_FRACTION), MAX_WORKERS_PER_GPU * gpu_count))


def plan_topology(settings: ServeSettings, runtime_directory: Path) -> Topology:
    """Resolve `--device` and `--workers`. Raises `YolodError` if a requested GPU is missing."""
    gpu_uuids = {} if settings.device == "cpu" else _find_gpus(settings.device)
    worker_count = settings.workers
    if worker_count == "auto":
        worker_count = choose_worker_count(len(gpu_uuids), get_available_cpu_count())
    return Topology(worker_count, gpu_uuids, runtime_directory)


def _find_gpus(requested: str) -> dict[str, str]:
    """Query the driver in a child, since a process that has initialized CUDA must not fork."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_send_gpus, args=(requested, sender)
    )
    with receiver:
        with sender:
            process.start()
        try:
            response: dict[str, str] | str = json.loads(receiver.recv_bytes())
        except EOFError:
            response = "the query for GPUs crashed; check the NVIDIA driver, or use --device cpu"
    process.join()
    if isinstance(response, str):
        raise YolodError(response)
    return response


def _send_gpus(requested: str, sender: Connection) -> None:
    from model.engines.devices import get_gpu_uuid, resolve_devices

    response: dict[str, str] | str
    try:
        response = {
            name: get_gpu_uuid(name) for name in resolve_devices(requested) if name != "cpu"
        }
    except YolodError as error:
        response = str(error)
    sender.send_bytes(json.dumps(response).encode())
