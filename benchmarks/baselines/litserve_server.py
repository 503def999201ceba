"""The LitServe baseline."""

from typing import Annotated, Any

import litserve
from fastapi import Body

from benchmarks.baselines.models import BaselineConfig, load_model


class DetectionApi(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, config: BaselineConfig, route: str) -> None:
        batch_timeout = 0.002 if config.max_batch > 1 else 0
        super().__init__(
            max_batch_size=config.max_batch, batch_timeout=batch_timeout, api_path=route
        )
        self._config = config

    def setup(self, device: str) -> None:
        self._model = load_model(self._config)

    def decode_request(self, request: Annotated[bytes, Body()]) -> Any:
        return self._model.preprocess(request)

    def predict(self, x: Any) -> Any:
        return self._model.detect(x) if isinstance(x, list) else self._model.detect([x])[0]


def serve(config: BaselineConfig, port: int, route: str) -> None:
    server = litserve.LitServer(
        DetectionApi(config, route),
        accelerator="cpu",  # the model selects its own device
        devices=1,
        workers_per_device=config.worker_count,
        timeout=False,
        fast_queue=config.engine != "eager",
    )
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)
