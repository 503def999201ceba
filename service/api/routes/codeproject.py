"""The CodeProject.AI routes that run no model, and so need no API key."""

from typing import Literal, TypedDict

from fastapi import APIRouter, Request

from service.api.state import get_app_state


class CustomModels(TypedDict):
    success: Literal[True]
    models: list[str]


class Ping(TypedDict):
    success: Literal[True]


router = APIRouter(tags=["other protocols"])


@router.get("/v1/vision/custom/list", include_in_schema=False)
@router.post("/v1/vision/custom/list")
async def list_custom_models(request: Request) -> CustomModels:
    """The names that `/v1/vision/custom/{model}` takes."""
    return {
        "success": True,
        "models": [client.info.name for client in get_app_state(request).models],
    }


@router.get("/v1/status/ping")
async def ping() -> Ping:
    """Succeeds while the server responds."""
    return {"success": True}
