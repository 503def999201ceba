"""The protocol of Hugging Face's `InferenceClient.object_detection`."""

from typing import Annotated, TypedDict

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from service.api import errors, openapi, uploads
from service.api.context import admit_request
from service.api.schemas import MsgspecJSONResponse, iter_rounded_detections
from service.api.state import select_client
from service.settings import DetectionOptions, TilingOptions

BODY_SCHEMA = openapi.build_request_body_schema(
    {
        "application/octet-stream": openapi.BINARY_SCHEMA,
        "application/json": openapi.build_object_schema(
            "inputs",
            inputs=openapi.BASE64_SCHEMA,
            parameters={"type": "object", "properties": {"threshold": openapi.CONFIDENCE_SCHEMA}},
        ),
    }
)


class Parameters(msgspec.Struct, forbid_unknown_fields=True):
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class Inputs(msgspec.Struct):
    inputs: str
    parameters: Parameters | None = None


class Corners(TypedDict):
    xmin: int
    ymin: int
    xmax: int
    ymax: int


class FoundObject(TypedDict):
    label: str
    score: float
    box: Corners


class InferenceFailure(TypedDict):
    error: str


class HuggingFaceRoute(APIRoute):
    def format_error(self, detail: str) -> InferenceFailure:
        return InferenceFailure(error=detail)


router = APIRouter(
    tags=["other protocols"],
    responses=errors.build_openapi_responses(InferenceFailure),
    route_class=HuggingFaceRoute,
)


def _parse_request(body: bytes, content_type: str) -> tuple[bytes, DetectionOptions]:
    if not uploads.is_json(body):
        return uploads.extract_image(body, content_type), DetectionOptions()
    payload = uploads.parse_json(body, Inputs)
    threshold = (payload.parameters or Parameters()).threshold
    options = DetectionOptions() if threshold is None else DetectionOptions(confidence=threshold)
    return uploads.decode_base64(payload.inputs.encode()), options


@router.post(
    "/hf/object-detection",
    name="hugging_face",
    response_model=list[FoundObject],
    openapi_extra=openapi.build_query_schema("model", "tiles", "roi") | BODY_SCHEMA,
)
async def detect_huggingface(request: Request) -> Response:
    """Detect objects as a Hugging Face inference endpoint does."""
    client = select_client(request, request.query_params.get("model", ""))
    tiling = TilingOptions.model_validate(dict(request.query_params))
    async with admit_request(request, client) as context:
        image, options = await context.parse_body(_parse_request)
        options = options.model_copy(update=dict(tiling))
        result = await context.detect(image, client.build_postprocess_params(options))
    rows = iter_rounded_detections(result.detections, client.info.config.classes)
    return MsgspecJSONResponse(
        [
            FoundObject(label=label, score=score, box=Corners(xmin=x1, ymin=y1, xmax=x2, ymax=y2))
            for label, score, (x1, y1, x2, y2) in rows
        ]
    )
