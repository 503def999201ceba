"""The native detection routes."""

from contextlib import aclosing
from functools import lru_cache, partial
from time import perf_counter

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from model.errors import ImageError, InferenceError
from model.processing.drawing import encode_jpeg
from model.types import PostprocessParams
from service.api import errors, schemas, uploads
from service.api.context import admit_request
from service.api.openapi import (
    BASE64_SCHEMA,
    BINARY_SCHEMA,
    build_object_schema,
    build_query_schema,
    build_request_body_schema,
)
from service.api.schemas import MsgspecJSONResponse, build_detection_response
from service.api.state import select_client
from service.inference.client import EngineClient
from service.settings import QueryOptions

QUERY_SCHEMA = build_query_schema()
SINGLE_IMAGE_SCHEMA = QUERY_SCHEMA | build_request_body_schema(
    {
        "multipart/form-data": build_object_schema("image", image=BINARY_SCHEMA),
        "application/octet-stream": BINARY_SCHEMA,
        "application/json": build_object_schema("image", image=BASE64_SCHEMA),
    }
)
BATCH_SCHEMA = QUERY_SCHEMA | build_request_body_schema(
    {
        "multipart/form-data": build_object_schema(
            "images", images={"type": "array", "items": BINARY_SCHEMA}
        )
    }
)

router = APIRouter(tags=["detection"], responses=errors.build_openapi_responses())


@lru_cache(64)  # a client sends the same query with every image
def _parse_query_options(query_string: bytes) -> QueryOptions:
    query = QueryParams(query_string)
    return QueryOptions.model_validate({**query, "classes": query.getlist("classes")})


def _validate_request(request: Request) -> tuple[EngineClient, PostprocessParams, int]:
    """Check the query before the body is read. Returns the client, its parameters and `top_k`."""
    options = _parse_query_options(request.scope["query_string"])
    client = select_client(request, options.model)
    return client, client.build_postprocess_params(options), options.top_k


@router.post("/v1/detect", response_model=schemas.Result, openapi_extra=SINGLE_IMAGE_SCHEMA)
async def detect(request: Request) -> Response:
    """Detect the objects in one image: raw bytes, a multipart file, or base64 in JSON."""
    client, params, top_k = _validate_request(request)
    async with admit_request(request, client) as context:
        result = await context.detect(await context.parse_body(uploads.extract_image), params)
    return MsgspecJSONResponse(build_detection_response(client.info, result, top_k))


@router.post("/v1/detect/batch", response_model=schemas.BatchResult, openapi_extra=BATCH_SCHEMA)
async def detect_batch(request: Request) -> Response:
    """Detect the objects in many files. Results keep their order, and a bad file fails alone."""
    client, params, top_k = _validate_request(request)

    async def detect_part(part: uploads.Part) -> schemas.BatchEntry:
        try:
            result = await context.detect(part.data, params)
        except (ImageError, InferenceError) as error:
            return {"filename": part.filename, "error": errors.build_problem_details(error)}
        response = build_detection_response(client.info, result, top_k)
        return {"filename": part.filename, "result": response}

    async with admit_request(request, client) as context:
        parts = await context.parse_body(uploads.extract_files)
        context.reservation.acquire_permits(len(parts) - 1)
        max_in_flight = context.admit_tiles(params, len(parts))
        async with aclosing(client.map_ordered(detect_part, parts, max_in_flight)) as entries:
            results = [entry async for entry in entries]
    return MsgspecJSONResponse(schemas.BatchResult(results=results))


@router.post(
    "/v1/annotate",
    response_class=Response,
    responses={
        200: {"description": "The image", "content": {"image/jpeg": {"schema": BINARY_SCHEMA}}}
    },
    openapi_extra=SINGLE_IMAGE_SCHEMA,
)
async def annotate(request: Request) -> Response:
    """Get the EXIF-oriented image back as a JPEG, with its boxes drawn."""
    client, params, _ = _validate_request(request)
    async with admit_request(request, client) as context:
        image = await context.parse_body(uploads.extract_image)
        result = await context.detect(image, params)
        start_time = perf_counter()
        pixels = await client.annotate(image, result.detections)
        jpeg = await client.executor.run(partial(encode_jpeg, pixels))
        context.record_durations({"draw": perf_counter() - start_time})
    return Response(jpeg, media_type="image/jpeg")
