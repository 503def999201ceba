"""One HTTP worker: uvicorn around the served models, from listening to draining."""

import logging
import os
import signal
import socket
from collections.abc import Callable, Sequence

from prometheus_client.registry import Collector

from model.cpu import enable_batch_scheduling
from model.errors import YolodError
from service.api.admission import AdmissionController
from service.api.app import create_app
from service.api.http_protocol import HttpServer
from service.api.state import AppState
from service.inference.served_models import ServedModels
from service.settings import ServeSettings
from service.supervisor import SupervisorChannel

logger = logging.getLogger("yolod")


async def serve_http(
    models: ServedModels,
    settings: ServeSettings,
    listener: socket.socket,
    supervisor: SupervisorChannel,
    create_collectors: Callable[[], Sequence[Collector]],
) -> None:
    """Serve on `listener` until SIGTERM, or until the supervisor exits.

    `create_collectors` returns the additional Prometheus collectors for a scrape.

    Raises:
        YolodError: If the engine of any of `models` has failed permanently.
    """

    def should_continue() -> bool:
        return models.fatal_error is None and supervisor.is_alive

    admission = AdmissionController(settings.max_queue, settings.max_upload)
    state = AppState(settings, models, admission, create_collectors)
    server = HttpServer(
        create_app(state), listener, settings, state.start_draining, should_continue
    )
    enable_batch_scheduling()
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn installs it only once it serves
    supervisor.report_started()
    supervisor.wait_until_serving()

    info = models.default.info
    labels = {
        "model": info.name,
        "device": info.device,
        "engine": info.engine,
        "precision": info.precision,
    }
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("ready", extra={"fields": {"url": url, "pid": os.getpid(), **labels}})
    await server.serve()
    if models.fatal_error:
        raise YolodError(str(models.fatal_error))
