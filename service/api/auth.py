"""API key authentication, as a dependency of the routers that run the model."""

import hmac
from collections.abc import Iterable
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from service.api import uploads
from service.api.body import peek_body
from service.api.context import limit_upload_time
from service.api.state import get_app_state

API_KEY_HINT = "send it as Authorization: Bearer KEY, or as X-API-Key: KEY"
BODY_PREFIX_BYTES = 4096
SECURITY_SCHEMES: dict[str, Any] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


async def require_api_key(request: Request) -> None:
    """Raise a 401 `HTTPException` unless `request` has the server's key.

    The key is read from the headers. If the route's class has an `api_key_field`, it is also read
    from that form field, within the first `BODY_PREFIX_BYTES` of the body.
    """
    settings = get_app_state(request).settings
    assert settings.api_key is not None
    expected_key = settings.api_key.get_secret_value().encode()
    if _contains_key(_get_header_keys(request), expected_key):
        return
    hint = API_KEY_HINT
    if field_name := getattr(request.scope["route"], "api_key_field", None):
        async with limit_upload_time(settings.timeout):
            prefix = await peek_body(request, BODY_PREFIX_BYTES)
        content_type = request.headers.get("content-type", "")
        if uploads.is_multipart(content_type):
            parts = uploads.parse_form(prefix, content_type, require_complete=False)
            if _contains_key((p.data for p in parts if p.name == field_name), expected_key):
                return
        hint += f", or as {field_name} before the image"
    raise HTTPException(401, f"the API key is missing or wrong; {hint}")


def _get_header_keys(request: Request) -> list[bytes]:
    keys = [request.headers.get("x-api-key", "")]
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    return [key.strip().encode() for key in keys]


def _contains_key(keys: Iterable[bytes], expected_key: bytes) -> bool:
    return any(hmac.compare_digest(key, expected_key) for key in keys)
