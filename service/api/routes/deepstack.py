"""The DeepStack and CodeProject.AI protocol, as Frigate and Home Assistant use it."""

from typing import Literal, TypedDict

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from service.api import errors, openapi, uploads
from service.api.context import admit_request
from service.api.schemas import MsgspecJSONResponse, iter_rounded_detections
from service.api.state import select_client
from service.settings import DetectionOptions, TilingOptions

MAX_PREDICTIONS = 20  # the size of Frigate's result buffer
# Frigate stops reading at the first label that is not one of COCO's.
COCO_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
FORM_SCHEMA = openapi.build_object_schema(
    "image",
    api_key={"type": "string", "default": ""},
    min_confidence=openapi.CONFIDENCE_SCHEMA,
    image=openapi.BINARY_SCHEMA,
)
BODY_SCHEMA = openapi.build_request_body_schema({"multipart/form-data": FORM_SCHEMA})


class Prediction(TypedDict):
    label: str
    confidence: float
    x_min: int
    y_min: int
    x_max: int
    y_max: int


class Predictions(TypedDict):
    success: Literal[True]
    predictions: list[Prediction]


class Failure(TypedDict):
    success: Literal[False]
    error: str


class DeepStackRoute(APIRoute):
    api_key_field = "api_key"

    def format_error(self, detail: str) -> Failure:
        return Failure(success=False, error=detail)


router = APIRouter(
    tags=["other protocols"],
    responses=errors.build_openapi_responses(Failure),
    route_class=DeepStackRoute,
)


def _parse_request(body: bytes, content_type: str) -> tuple[bytes, DetectionOptions]:
    parts = uploads.parse_form(body, content_type)
    values: dict[str, object] = {"max_detections": MAX_PREDICTIONS}
    if min_confidence := {part.name: part.data for part in parts}.get("min_confidence"):
        values["confidence"] = min_confidence
    try:
        options = DetectionOptions.model_validate(values)
    except ValidationError:
        raise HTTPException(422, "min_confidence: give a number from 0 to 1") from None
    return uploads.extract_single_file(parts), options


@router.post(
    "/v1/vision/detection",
    name="deepstack",
    response_model=Predictions,
    openapi_extra=openapi.build_query_schema("model", "tiles", "roi") | BODY_SCHEMA,
)
async def detect_deepstack(request: Request) -> Response:
    """Detect objects as DeepStack and CodeProject.AI do."""
    return await _detect(request, request.query_params.get("model", ""))


@router.post(
    "/v1/vision/custom/{model}",
    response_model=Predictions,
    openapi_extra=openapi.build_query_schema("tiles", "roi") | BODY_SCHEMA,
)
async def detect_custom(request: Request, model: str) -> Response:
    """Detect objects with a named model, as DeepStack and CodeProject.AI do with a custom one."""
    return await _detect(request, model)


async def _detect(request: Request, model_name: str) -> Response:
    client = select_client(request, model_name)
    tiling = TilingOptions.model_validate(dict(request.query_params))
    async with admit_request(request, client) as context:
        image, options = await context.parse_body(_parse_request)
        options = options.model_copy(update=dict(tiling))
        result = await context.detect(image, client.build_postprocess_params(options))
    rows = iter_rounded_detections(result.detections, client.info.config.classes)
    predictions = [
        Prediction(
            label=COCO_NAMES.get(label, label),
            confidence=score,
            x_min=x1,
            y_min=y1,
            x_max=x2,
            y_max=y2,
        )
        for label, score, (x1, y1, x2, y2) in rows
    ]
    return MsgspecJSONResponse(Predictions(success=True, predictions=predictions))
