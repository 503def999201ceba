"""The mosec baseline: one stage, or a decoding stage that feeds a batched inference stage."""

import os
import pickle
import sys
from typing import Any

import mosec

from benchmarks.baselines.models import READY_MESSAGE, BaselineConfig, load_model
from model.model_file import read_model_file
from model.processing.preprocessing import PreprocessedImage, preprocess_image

CONFIG_VARIABLE = "BASELINE_CONFIG"  # mosec constructs its workers with no arguments


class DecodeWorker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._model_config = read_model_file("resnet18").config
        print(READY_MESSAGE, flush=True)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> PreprocessedImage:
        return preprocess_image(data, self._model_config)


class InferenceWorker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._model = load_model(pickle.loads(bytes.fromhex(os.environ[CONFIG_VARIABLE])))

    def deserialize(self, data: bytes) -> Any:  # called only in the first stage
        return self._model.preprocess(data)

    def forward(self, x: Any) -> Any:
        return self._model.detect(x) if isinstance(x, list) else self._model.detect([x])[0]


def serve(config: BaselineConfig, port: int, route: str) -> None:
    os.environ[CONFIG_VARIABLE] = pickle.dumps(config).hex()
    flags = f"--address 127.0.0.1 --port {port} --timeout 60000 --log-level warning"
    sys.argv[1:] = flags.split()
    server = mosec.Server()
    if config.decode_worker_count:
        server.append_worker(DecodeWorker, num=config.decode_worker_count, route=route)
    server.append_worker(
        InferenceWorker,
        num=config.worker_count,
        max_batch_size=config.max_batch,
        max_wait_time=2,
        route=route,
    )
    server.run()
