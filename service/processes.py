"""The entry points of the server's child processes. The supervisor never imports this module."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Coroutine

import uvloop
from prometheus_client.registry import Collector

from model.cpu import get_available_cpu_count
from service import metrics
from service.active_requests import ActiveRequestTable
from service.collectors import GpuCollector, ProcessGroupCollector
from service.inference.engine_core import DetectorLoader, load_configured_detector
from service.inference.executor import DecodeExecutor
from service.inference.in_process import InProcessEngineClient
from service.inference.ipc_client import EngineConnector
from service.inference.ipc_server import IpcServer, bind_engine_socket
from service.inference.registry import ModelRegistry, collect_garbage
from service.inference.served_models import ServedModels
from service.logging_config import restart_logging
from service.settings import ServeSettings
from service.supervisor import POLL_INTERVAL, SupervisorChannel
from service.topology import Topology

API_KEY_TARGET = "api-key-file"

logger = logging.getLogger("yolod")


def run_worker(
    settings: ServeSettings,
    topology: Topology,
    index: int,
    listener: socket.socket,
    active_requests: ActiveRequestTable,
    load_detector: DetectorLoader | None,
    supervisor: SupervisorChannel,
) -> None:
    """Run HTTP worker number `index` on `listener`, until SIGTERM."""
    from service.api.server import serve_http  # engine processes do not need FastAPI

    restart_logging(metrics.dropped_log_lines.inc)
    core_count = max(1, get_available_cpu_count() // topology.worker_count)
    executor = DecodeExecutor(core_count, active_requests)

    def create_collectors() -> list[Collector]:
        if not topology.has_engine_processes:
            return []
        return [ProcessGroupCollector(topology.read_pids()), GpuCollector(topology.gpu_uuids)]

    async def serve() -> None:
        models, registry = ServedModels(), None

        def use_current_core(model_index: int) -> None:
            assert registry is not None
            models.set_client(
                model_index, InProcessEngineClient(registry.cores[model_index], executor)
            )

        async def reload() -> None:
            _reload_api_key(settings)
            if registry:
                await registry.reload(use_current_core)

        _handle_reload_signal(reload)
        if topology.has_engine_processes:
            paths = topology.get_engine_socket_paths()
            first = index % len(paths)  # the device that this worker's /v1/model reports
            connector = EngineConnector(models, executor, settings.max_queue)
            await connector.connect(paths[first:] + paths[:first], len(settings.model))
        else:
            registry = ModelRegistry(settings, "cpu", load_detector or load_configured_detector)
            for model_index in range(len(registry.cores)):
                use_current_core(model_index)
        collect_garbage()
        await serve_http(models, settings, listener, supervisor, create_collectors)

    uvloop.run(serve())


def run_engine(
    settings: ServeSettings,
    topology: Topology,
    index: int,
    load_detector: DetectorLoader | None,
    supervisor: SupervisorChannel,
) -> None:
    """Run the engine of device number `index`, until it fails or the supervisor exits."""
    restart_logging(metrics.dropped_log_lines.inc)

    async def serve() -> None:
        _handle_reload_signal(lambda: registry.reload(server.retire_connections))
        device = topology.devices[index]
        registry = ModelRegistry(settings, device, load_detector or load_configured_detector)
        server = IpcServer(registry)
        collect_garbage()
        listener = bind_engine_socket(topology.get_engine_socket_paths()[index])
        task = asyncio.create_task(server.serve(listener))
        supervisor.report_started()
        while supervisor.is_alive and not registry.fatal_error and not task.done():
            await asyncio.wait([task], timeout=POLL_INTERVAL)
        if registry.fatal_error:
            logger.error("%s", registry.fatal_error)
            await asyncio.sleep(POLL_INTERVAL)  # the pending requests' responses name this cause
        elif task.done():
            task.result()

    uvloop.run(serve())


def _handle_reload_signal(reload: Callable[[], Coroutine[None, None, None]]) -> None:
    """Run `reload` on each SIGHUP. One that arrives during start-up is handled after it."""
    tasks: set[asyncio.Task[None]] = set()

    def start_reload() -> None:
        tasks.add(task := asyncio.create_task(reload()))
        task.add_done_callback(tasks.discard)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, start_reload)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # the supervisor blocked it


def _reload_api_key(settings: ServeSettings) -> None:
    try:
        settings.reload_api_key()
    except (OSError, ValueError) as error:
        logger.error(
            "reload failed", extra={"fields": {"file": API_KEY_TARGET, "error": str(error)}}
        )
        metrics.reload_failed.labels(API_KEY_TARGET).set(1)
    else:
        metrics.reload_failed.labels(API_KEY_TARGET).set(0)
