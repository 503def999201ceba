"""Assembly of the ASGI application."""

from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any

from fastapi import Depends
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from service.api import auth, errors
from service.api.middleware import ObservabilityMiddleware
from service.api.routes import codeproject, deepstack, demo, detection, health, huggingface, models
from service.api.state import AppState

# Each router, and whether it is served without the API key. Paths are matched in this order.
ROUTERS = (
    (detection.router, False),
    (codeproject.router, True),
    (deepstack.router, False),
    (huggingface.router, False),
    (models.router, True),
    (health.router, True),
    (demo.router, True),
    (demo.preview_router, False),
)


def create_app(state: AppState) -> ASGIApp:
    """Build the application of one HTTP worker around its `state`."""
    app = FastAPIOffline(  # serves the scripts of /docs itself, so the page works without internet
        title="yolod",
        summary="Object detection with YOLOv1.",
        version=metadata.version("yolod"),
        redoc_url=None,
        exception_handlers=dict.fromkeys(errors.HANDLED_ERRORS, errors.handle_exception),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.yolod = state
    dependencies = [Depends(auth.require_api_key)] if state.settings.api_key else []
    for router, is_public in ROUTERS:
        app.include_router(router, dependencies=[] if is_public else dependencies)
    app.mount("/static", StaticFiles(directory=demo.STATIC_DIRECTORY))
    build_schema = partial(_build_openapi_schema, app.openapi, bool(state.settings.api_key))
    app.openapi = cache(build_schema)  # type: ignore[method-assign]  # FastAPI's documented hook
    if not state.settings.cors_origins:
        return ObservabilityMiddleware(app)
    return ObservabilityMiddleware(
        CORSMiddleware(
            app,
            allow_origins=state.settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", "X-API-Key", "X-Request-ID"],
            expose_headers=["Retry-After", "Server-Timing", "X-Request-ID"],
        )
    )


def _build_openapi_schema(
    build_default_schema: Callable[[], dict[str, Any]], has_api_key: bool
) -> dict[str, Any]:
    schema = build_default_schema()
    for path_item in schema["paths"].values():
        for operation in path_item.values():
            errors.add_default_error_responses(operation["responses"])
            content = operation["responses"]["200"]["content"]
            if "image/jpeg" in content:  # openapi-python-client knows no other binary media type
                content["application/octet-stream"] = content["image/jpeg"]
    if has_api_key:
        _add_security_schemes(schema)
    return schema


def _add_security_schemes(schema: dict[str, Any]) -> None:
    schema["components"]["securitySchemes"] = auth.SECURITY_SCHEMES
    for router, is_public in ROUTERS:
        for route in [] if is_public else router.routes:
            assert isinstance(route, APIRoute)
            for operation in schema["paths"].get(route.path, {}).values():
                operation["security"] = [{name: []} for name in auth.SECURITY_SCHEMES]
