"""The JSON responses. The class names are released OpenAPI schema names, and must not change."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NotRequired, TypedDict

import msgspec
from starlette.responses import Response

from model.types import Detections
from service.inference.client import DetectionResult
from service.inference.messages import EngineInfo


class MsgspecJSONResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class Box(TypedDict):
    """Corners in pixels of the EXIF-oriented image, from its top left."""

    x1: float
    y1: float
    x2: float
    y2: float


class Detection(TypedDict):
    label: str
    class_id: int
    score: float
    box: Box
    class_scores: dict[str, float]


class Result(TypedDict):
    """One image's detections, in order of descending score."""

    model: str
    width: int
    height: int
    detections: list[Detection]


class Problem(TypedDict):
    """RFC 9457 problem details."""

    title: str
    status: int
    detail: str


class BatchEntry(TypedDict):
    """A file's result, or else its error."""

    filename: str | None
    result: NotRequired[Result]
    error: NotRequired[Problem]


class BatchResult(TypedDict):
    results: list[BatchEntry]


class Shape(TypedDict):
    width: int
    height: int


class ModelInfo(TypedDict):
    name: str
    sha256: str
    network: str
    classes: list[str]
    input_shapes: list[Shape]
    device: str
    engine: str
    precision: str
    max_batch: int
    decoder: str
    license: str | None


class Health(TypedDict):
    status: Literal["ok"]


def build_model_info(info: EngineInfo) -> ModelInfo:
    """Build the response of `/v1/model`."""
    config = info.config
    return {
        "name": info.name,
        "sha256": info.sha256,
        "network": config.network,
        "classes": list(config.classes),
        "input_shapes": [{"width": width, "height": height} for width, height in config.shapes],
        "device": info.device,
        "engine": info.engine,
        "precision": info.precision,
        "max_batch": info.max_batch,
        "decoder": info.decoder,
        "license": config.license,
    }


def build_detection_response(info: EngineInfo, result: DetectionResult, top_k: int) -> Result:
    """Build the response of `/v1/detect`, with the `top_k` class scores of each detection."""
    return {
        "model": info.name,
        "width": result.image_size[0],
        "height": result.image_size[1],
        "detections": list(_iter_detections(result.detections, info.config.classes, top_k)),
    }


def _iter_detections(
    detections: Detections, classes: Sequence[str], top_k: int
) -> Iterator[Detection]:
    rows = zip(
        detections.class_ids.tolist(),
        detections.boxes.astype(float).round(1).tolist(),
        detections.class_scores.astype(float).round(4).tolist(),
        (-detections.class_scores)
        .argsort(1, kind="stable")[:, : min(top_k, len(classes))]
        .tolist(),
        strict=True,
    )
    for class_id, (x1, y1, x2, y2), scores, top_class_ids in rows:
        yield {
            "label": classes[class_id],
            "class_id": class_id,
            "score": scores[class_id],
            "box": {"x1": x1, "y1": y1, "x2": x2, "y2": y2},
            "class_scores": {classes[index]: scores[index] for index in top_class_ids},
        }


def iter_rounded_detections(
    detections: Detections, classes: Sequence[str]
) -> Iterator[tuple[str, float, list[int]]]:
    """Yield each detection's label, score and integer `[x1, y1, x2, y2]`, for other protocols."""
    labels = [classes[class_id] for class_id in detections.class_ids]
    scores = detections.scores.astype(float).round(4).tolist()
    return zip(labels, scores, detections.boxes.round().astype(int).tolist(), strict=True)
