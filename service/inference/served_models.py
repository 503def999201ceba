"""The models that an HTTP worker serves: one `EngineClient` for the current version of each."""

from collections.abc import Iterator

from service import metrics
from service.inference.client import EngineClient
from service.inference.messages import EngineDeadError, EngineInfo


class ServedModels:
    """A request selects its client once, so a reload never mixes two versions in one response."""

    def __init__(self) -> None:
        self._clients: dict[int, EngineClient] = {}

    def __iter__(self) -> Iterator[EngineClient]:
        return iter(self._clients.values())

    @property
    def default(self) -> EngineClient:
        """The client of the first model."""
        return self._clients[0]

    @property
    def fatal_error(self) -> EngineDeadError | None:
        """The error that has stopped any of the models permanently."""
        return next((client.fatal_error for client in self if client.fatal_error), None)

    def get_client(self, index: int) -> EngineClient | None:
        """Return the client of model number `index`, or None if that is not loaded yet."""
        return self._clients.get(index)

    def find_client(self, name: str) -> EngineClient | None:
        """Return the client whose model has the name `name`, or else that alias."""
        matches = [client for client in self if client.info.name == name]
        return next(iter(matches or [client for client in self if client.info.alias == name]), None)

    def set_client(self, index: int, client: EngineClient) -> None:
        """Serve model number `index` through `client` from now on. Add models in index order."""
        if previous := self._clients.get(index):
            _set_model_gauge(previous.info, 0)
        self._clients[index] = client
        _set_model_gauge(client.info, 1)


def _set_model_gauge(info: EngineInfo, value: int) -> None:
    labels = info.name, info.sha256, info.device, info.engine, info.precision
    metrics.model_info.labels(*labels).set(value)
