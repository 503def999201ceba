"""Probes and metrics. They need no API key, and respond however full the queue is."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from service import metrics
from service.api import schemas
from service.api.state import get_app_state

router = APIRouter(tags=["operations"])


@router.get(
    "/healthz", name="alive", responses={503: {"description": "The engine is dead or hung"}}
)
async def check_liveness(request: Request) -> schemas.Health:
    """Whether the process should be left running."""
    if error := get_app_state(request).models.fatal_error:
        raise HTTPException(503, str(error))
    return {"status": "ok"}


@router.get(
    "/readyz",
    name="ready",
    responses={503: {"description": "Shutting down, or no engine is running"}},
)
async def check_readiness(request: Request) -> schemas.Health:
    """Whether the process should be sent traffic."""
    if get_app_state(request).is_draining:
        raise HTTPException(503, "the server is shutting down")
    for client in get_app_state(request).models:
        if not client.is_ready:
            raise HTTPException(503, str(client.fatal_error or "the engine is restarting"))
    return {"status": "ok"}


@router.get("/metrics", name="prometheus", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:  # runs in a thread, since it reads many files
    """Prometheus metrics, summed over all workers."""
    return Response(
        metrics.render_metrics(get_app_state(request).create_collectors()),
        media_type=CONTENT_TYPE_PLAIN_0_0_4,
    )
