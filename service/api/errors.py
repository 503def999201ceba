"""Conversion of exceptions to HTTP responses, and their OpenAPI description."""

from http import HTTPStatus
from traceback import clear_frames
from typing import Any

from fastapi import Request, Response
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException

from model import errors
from service.api.schemas import MsgspecJSONResponse, Problem
from service.inference.messages import EngineDeadError

PROBLEM_MEDIA_TYPE = "application/problem+json"
PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; it is logged and counted, but never received

STATUS_BY_ERROR: dict[type[Exception], int] = {
    errors.UnsupportedImageError: 415,
    errors.ImageTooLargeError: 413,
    errors.RegionError: 422,
    errors.ImageError: 400,
    errors.OptionError: 422,
    errors.InferenceError: 500,
    EngineDeadError: 503,
}
HANDLED_ERRORS = (HTTPException, ValidationError, *STATUS_BY_ERROR, Exception)
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}
STATUS_DESCRIPTIONS = {
    400: "The image or its encoding is corrupt, truncated or missing",
    401: "The API key is missing or wrong",
    404: "No served model has the requested name",
    408: "The upload timed out",
    413: "The body, the image or the number of files is over a limit",
    415: "The bytes are not in a supported image format",
    422: "An option or class is unknown or out of range, or `roi` is outside the image",
    500: "The server or its engine failed; the log has the cause",
    503: "The queue is full; try again after `Retry-After` seconds",
    504: "No result was ready before the deadline",
}


def build_problem_details(error: Exception) -> Problem:
    """Describe `error` for a client. An unexpected type gives a 500 that reveals nothing."""
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
    elif isinstance(error, ValidationError):
        status, detail = 422, "; ".join(map(_format_validation_error, error.errors()[:5]))
    elif statuses := [code for type_, code in STATUS_BY_ERROR.items() if isinstance(error, type_)]:
        status, detail = statuses[0], str(error)
    else:
        status, detail = 500, "the server failed; its log has the cause under this X-Request-ID"
    is_nonstandard = status == CLIENT_CLOSED_REQUEST
    title = "Client Closed Request" if is_nonstandard else HTTPStatus(status).phrase
    return {"title": title, "status": status, "detail": detail}


def _format_validation_error(error: ErrorDetails) -> str:
    message = "there is no such option" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{str(error['loc'][0])[:80]}: {message}"


async def handle_exception(request: Request, error: Exception) -> Response:
    """Respond with problem details, or with the `format_error(detail)` of the route's class."""
    _release_frames(error)
    problem = build_problem_details(error)
    headers = HEADERS_BY_STATUS.get(problem["status"]) or getattr(error, "headers", None)
    if format_error := getattr(request.scope.get("route"), "format_error", None):
        return MsgspecJSONResponse(format_error(problem["detail"]), problem["status"], headers)
    return MsgspecJSONResponse(problem, problem["status"], headers, PROBLEM_MEDIA_TYPE)


def _release_frames(error: BaseException | None) -> None:
    """Free the body now. Tracebacks form reference cycles, which would keep it until a GC run."""
    while error:
        clear_frames(error.__traceback__)
        error = error.__context__


def build_openapi_responses(error_type: type = Problem) -> dict[int | str, dict[str, Any]]:
    """Describe the error responses of a route that runs the model, as bodies of `error_type`."""
    # FastAPI turns a "model" into a reference, but always under the media type application/json.
    body = {"content": PROBLEM_CONTENT} if error_type is Problem else {"model": error_type}
    return {
        status: {"description": description, **body}
        for status, description in STATUS_DESCRIPTIONS.items()
    }


def add_default_error_responses(responses: dict[str, Any]) -> None:
    """Add a 500 to an OpenAPI operation's `responses`, and `Problem` to errors with no content."""
    responses.setdefault("500", {"description": STATUS_DESCRIPTIONS[500]})
    for status, response in responses.items():
        if int(status) >= 400:
            response.setdefault("content", PROBLEM_CONTENT)
