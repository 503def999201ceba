"""Ultralytics behind FastAPI. It imports nothing from yolod, so another interpreter can run it.

Arguments: model_path config_directory port route worker_count predict_options, the last as JSON.
"""

import json
import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

READY_MESSAGE = "an Ultralytics worker is ready"


def configure_offline_mode(config_directory: Path) -> dict[str, str]:
    """Write Ultralytics' settings under `config_directory`, and return the variables to set.

    Together they disable Ultralytics' analytics, online checks and package installation, and the
    telemetry of both runtimes. They take effect only if set before those libraries are imported.
    """
    settings_path = config_directory / "Ultralytics" / "settings.json"
    settings_path.parent.mkdir(parents=True, exist_ok=True)
    settings_path.write_text(json.dumps({"sync": False}))
    return {
        "YOLO_CONFIG_DIR": str(config_directory),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
    }


def _create_app(model: Any, route: str, predict_options: Mapping[str, float]) -> FastAPI:
    app, lock = FastAPI(), threading.Lock()
    predict = partial(model.predict, device="cpu", verbose=False, **predict_options)
    predict(np.zeros((64, 64, 3), np.uint8))  # the first call loads and compiles the model

    def detect_objects(data: bytes) -> list[dict[str, Any]]:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        with lock:  # a YOLO instance is not thread-safe
            [result] = predict(image)
        return [
            {"label": result.names[int(class_id)], "score": score, "box": box}
            for *box, score, class_id in result.boxes.data.tolist()
        ]

    @app.post(route)
    async def detect(request: Request) -> JSONResponse:
        detections = await run_in_threadpool(detect_objects, await request.body())
        return JSONResponse({"detections": detections})

    return app


def _run_worker(create_app: Callable[[], FastAPI], port: int, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)  # Ultralytics sizes each runtime's thread pool from this
    server = uvicorn.Server(uvicorn.Config(create_app(), log_level="warning"))
    # With one shared socket, the first worker to wake could accept every connection.
    listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
    print(READY_MESSAGE, flush=True)
    server.run([listener])


def main() -> None:
    model_path, config_directory, port, route, worker_count, predict_options = sys.argv[1:]
    os.environ.update(configure_offline_mode(Path(config_directory)))
    model = import_module("ultralytics").YOLO(model_path, task="detect")
    create_app = partial(_create_app, model, route, json.loads(predict_options))
    cores, context = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    workers = [
        context.Process(
            target=_run_worker, args=(create_app, int(port), cores[index :: int(worker_count)])
        )
        for index in range(int(worker_count))
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
