"""The state that all requests of one HTTP worker share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import Request
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException

from service.api.admission import AdmissionController
from service.api.middleware import MODEL_NAME_KEY
from service.inference.client import EngineClient
from service.inference.served_models import ServedModels
from service.settings import ServeSettings


@dataclass
class AppState:
    settings: ServeSettings
    models: ServedModels
    admission: AdmissionController
    create_collectors: Callable[[], Sequence[Collector]]  # for each scrape
    is_draining: bool = False

    def start_draining(self) -> None:
        """Make /readyz fail from now on."""
        self.is_draining = True


def get_app_state(request: Request) -> AppState:
    """Return the state of the application that serves `request`."""
    state: AppState = request.app.state.yolod
    return state


def select_client(request: Request, model_name: str) -> EngineClient:
    """Return the client of `model_name`, or of the default model if that is empty.

    Raises:
        HTTPException: 404, with the served names, if there is no such model.
    """
    models = get_app_state(request).models
    client = models.find_client(model_name) if model_name else models.default
    if client is None:
        names = ", ".join(client.info.name for client in models)
        raise HTTPException(404, f"model: {model_name[:80]!r} is not one of {names}")
    request.scope[MODEL_NAME_KEY] = client.info.name
    return client
