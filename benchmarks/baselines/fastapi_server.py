"""A minimal FastAPI baseline, with no batching."""

from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

from benchmarks.baselines.models import BaselineConfig, load_model


def serve(config: BaselineConfig, port: int, route: str) -> None:
    model, app = load_model(config), FastAPI()

    @app.post(route)
    async def detect(request: Request) -> list[dict[str, Any]]:
        data = await request.body()
        return await run_in_threadpool(lambda: model.detect([model.preprocess(data)])[0])

    uvicorn.run(app, port=port, log_level="warning")
