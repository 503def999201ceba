"""Starts the server's processes. Only those import the modules that load native libraries."""

import os
import signal
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from service.active_requests import ActiveRequestTable
from service.listeners import Listeners
from service.settings import ServeSettings
from service.supervisor import ProcessSpec, Supervisor, SupervisorChannel
from service.topology import Topology, plan_topology

if TYPE_CHECKING:
    from service.inference.engine_core import DetectorLoader

MIN_HEARTBEAT_TIMEOUT = 5  # seconds; a busy event loop can be late by more than a short --watchdog


def launch_server(settings: ServeSettings, load_detector: DetectorLoader | None) -> None:
    """Run the server's processes until a signal arrives. Raises as `Supervisor.run` does."""
    # /dev/shm is writable even under a read-only root. The files take under 1 MB per process.
    parent_directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="yolod-", dir=parent_directory) as runtime_directory:
        topology = plan_topology(settings, Path(runtime_directory))
        if topology.has_engine_processes:  # prometheus_client reads this when it is imported
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = runtime_directory
        listeners = Listeners(settings.host, settings.port, topology.worker_count, settings.timeout)
        tables = {f"worker-{n}": ActiveRequestTable() for n in range(topology.worker_count)}
        supervisor = Supervisor(
            _build_process_specs(settings, topology, listeners, tables, load_detector),
            heartbeat_timeout=max(settings.watchdog, MIN_HEARTBEAT_TIMEOUT),
            on_started=listeners.listen,
            on_reload=partial(_reload_api_key, settings),
            on_child_exit=partial(_handle_child_exit, topology, tables),
        )
        try:
            supervisor.run()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not end the draining
            listeners.close()
            supervisor.stop()


def _build_process_specs(
    settings: ServeSettings,
    topology: Topology,
    listeners: Listeners,
    tables: dict[str, ActiveRequestTable],
    load_detector: DetectorLoader | None,
) -> list[ProcessSpec]:
    def run_worker(index: int, supervisor: SupervisorChannel) -> None:
        from service import processes

        topology.write_pid(f"worker-{index}", os.getpid())
        with closing(listeners):
            listener = listeners.sockets[index].dup()
        processes.run_worker(
            settings,
            topology,
            index,
            listener,
            tables[f"worker-{index}"],
            load_detector,
            supervisor,
        )

    def run_engine(index: int, supervisor: SupervisorChannel) -> None:
        from service import processes

        topology.write_pid(f"engine-{index}", os.getpid())
        listeners.close()
        processes.run_engine(settings, topology, index, load_detector, supervisor)

    engine_count = len(topology.devices) if topology.has_engine_processes else 0
    return [
        *(
            ProcessSpec(f"worker-{index}", partial(run_worker, index), drains=True)
            for index in range(topology.worker_count)
        ),
        *(
            ProcessSpec(f"engine-{index}", partial(run_engine, index), drains=False)
            for index in range(engine_count)
        ),
    ]


def _reload_api_key(settings: ServeSettings) -> None:
    """Give later replacement workers the new key. The running ones report a failure."""
    with suppress(OSError, ValueError):
        settings.reload_api_key()


def _handle_child_exit(
    topology: Topology, tables: dict[str, ActiveRequestTable], name: str, pid: int
) -> dict[str, object]:
    from prometheus_client.multiprocess import mark_process_dead

    from service import metrics

    mark_process_dead(pid, str(topology.runtime_directory))
    # With one worker there are no metric files: its replacement inherits this value by forking.
    metrics.process_restarts.labels(name.partition("-")[0]).inc()
    return {"request_ids": tables[name].drain()} if name in tables else {}
