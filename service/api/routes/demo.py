"""The demo page."""

from functools import partial
from pathlib import Path

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from model.files import SAMPLE_IMAGE_PATH
from model.processing.drawing import encode_jpeg
from model.types import Detections
from service.api import uploads
from service.api.context import admit_request
from service.api.state import get_app_state

STATIC_DIRECTORY = Path(__file__).parent.with_name("static")
# The browser then blocks cross-origin requests, and any script that is not one of the static files.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'self'"
)
NO_DETECTIONS = Detections(
    boxes=np.empty((0, 4), np.float32),
    class_ids=np.empty(0, np.intp),
    scores=np.empty(0, np.float32),
    class_scores=np.empty((0, 0), np.float32),
)

router = APIRouter(include_in_schema=False)
preview_router = APIRouter(include_in_schema=False)  # needs the API key


@router.get("/")
async def get_index_page() -> FileResponse:
    return FileResponse(
        STATIC_DIRECTORY / "index.html",
        headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY},
    )


@router.get("/sample.jpg")
async def get_sample_image() -> FileResponse:
    return FileResponse(SAMPLE_IMAGE_PATH)


@preview_router.post("/preview")
async def render_preview(request: Request) -> Response:
    """Return the uploaded image as the detection routes decode it, in a JPEG without metadata."""
    client = get_app_state(request).models.default
    async with admit_request(request, client) as context:
        image = await context.parse_body(uploads.extract_image)
        pixels = await client.annotate(image, NO_DETECTIONS)
        jpeg = await client.executor.run(partial(encode_jpeg, pixels))
    return Response(jpeg, media_type="image/jpeg")
