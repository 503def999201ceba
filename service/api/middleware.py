"""The outermost ASGI layer: request ids, Server-Timing, request metrics and the request log."""

import logging
import random
import re
from time import perf_counter

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service import metrics
from service.active_requests import MAX_REQUEST_ID_BYTES, current_request_id
from service.logging_config import log_request

REQUEST_ID_PATTERN = re.compile(f"[!-~]{{1,{MAX_REQUEST_ID_BYTES}}}")
MODEL_NAME_KEY = "yolod.model"  # in the scope of a request that has selected a model
QUIET_ROUTES = {"/healthz", "/readyz", "/metrics"}

logger = logging.getLogger("yolod")


def get_stage_durations(scope: Scope) -> dict[str, float]:
    """Return the seconds that the request of `scope` spent in each stage, for Server-Timing."""
    durations: dict[str, float] = scope["yolod.stages"]
    return durations


class ObservabilityMiddleware:
    """Counts, times and logs every response of `app`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, scope["yolod.stages"] = perf_counter(), {}
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = random.randbytes(8).hex()  # unique, not secret, so with no system call

        current_request_id.set(request_id)

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                total = perf_counter() - start_time
                stages = get_stage_durations(scope) | {"total": total}
                timing = ", ".join(
                    f"{name};dur={seconds * 1e3:.2f}" for name, seconds in stages.items()
                )
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id.encode()),
                    (b"server-timing", timing.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
                _record_response(scope, request_id, message["status"], total)
            await send(message)

        metrics.in_flight.inc()
        try:
            await self._app(scope, receive, send_observed)
        except Exception:  # the app has sent its 500 by now
            logger.exception("unexpected error", extra={"fields": {"request_id": request_id}})
        finally:
            metrics.in_flight.dec()


def _record_response(scope: Scope, request_id: str, status: int, seconds: float) -> None:
    # The route template, never the path: clients must not create labels, and URLs hold secrets.
    route = getattr(scope.get("route"), "path", "other")
    model_name = scope.get(MODEL_NAME_KEY, "")
    metrics.get_labeled_metric(metrics.requests, route, status, model_name).inc()
    metrics.get_labeled_metric(metrics.request_seconds, route, model_name).observe(seconds)
    # Shed requests are only counted, since logging them would add to the overload.
    if (status >= 400) if route in QUIET_ROUTES else (status != 503):
        fields = {
            "request_id": request_id,
            "method": scope["method"],
            "route": route,
            "status": status,
            "ms": round(seconds * 1e3, 1),
            "client": (scope.get("client") or [None])[0],
        }
        log_request(fields)
