"""The description of the served models."""

from fastapi import APIRouter, Request

from service.api import schemas
from service.api.state import get_app_state

router = APIRouter(tags=["operations"])


@router.get("/v1/model", name="model")
async def get_model_info(request: Request) -> schemas.ModelInfo:
    """The default model, and the device, engine and precision that run it."""
    return schemas.build_model_info(get_app_state(request).models.default.info)


@router.get("/v1/models")
async def list_models(request: Request) -> list[schemas.ModelInfo]:
    """Every served model, the default first."""
    return [schemas.build_model_info(client.info) for client in get_app_state(request).models]
