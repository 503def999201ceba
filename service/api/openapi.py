"""OpenAPI descriptions of request bodies. Routes read bodies themselves, to refuse them unread."""

from typing import Any

from service.settings import DetectionOptions, QueryOptions

# With any other example, /docs treats the form as edited, and copies it into the JSON editor.
BINARY_SCHEMA = {"type": "string", "format": "binary", "examples": [""]}
# /docs prefills a field with its example or default, and invents a value if it has neither.
BASE64_SCHEMA = {
    "type": "string",
    "description": "an image in base64; the example is a PNG of one pixel",
    "examples": [
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAA"
        "CklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
    ],
}
CONFIDENCE_SCHEMA = DetectionOptions.model_json_schema()["properties"]["confidence"]


def build_query_schema(*names: str) -> dict[str, Any]:
    """Return the `openapi_extra` of the `QueryOptions` called `names`, or of all of them."""
    schemas = QueryOptions.model_json_schema()["properties"]
    return {
        "parameters": [
            {
                "name": name,
                "in": "query",
                "description": schemas[name]["description"],
                "schema": schemas[name],
            }
            for name in names or schemas
        ]
    }


def build_request_body_schema(schemas_by_media_type: dict[str, Any]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that accepts each of the given media types."""
    content = {name: {"schema": schema} for name, schema in schemas_by_media_type.items()}
    return {"requestBody": {"required": True, "content": content}}


def build_object_schema(required: str, **properties: Any) -> dict[str, Any]:
    """Return the schema of an object with `properties`, of which one is `required`."""
    return {"type": "object", "properties": properties, "required": [required]}
