"""What an `EngineClient` and an `EngineCore` exchange: plain data, with no live object in it."""

import msgspec

from model.config import ModelConfig
from model.processing.preprocessing import EncodedJpeg
from model.types import Candidates, ImageArray


class EngineDeadError(Exception):
    """The engine has failed or hung, and cannot run further requests."""


class EngineInfo(msgspec.Struct, frozen=True):
    """A loaded model, and the engine that runs it."""

    name: str  # in responses, metrics and `model=`
    alias: str  # also accepted by `model=`: the bundled name, or the file's stem
    config: ModelConfig
    sha256: str
    device: str
    engine: str
    precision: str
    max_batch: int
    slot_count: int  # batches that can run at once
    decoder: str  # "gpu" if the engine accepts `EncodedJpeg`, or else "cpu"


class InferenceRequest(msgspec.Struct, frozen=True):
    """One network input."""

    image: ImageArray | EncodedJpeg  # pixels are (height, width, 3), in one of the input shapes
    confidence: float  # candidates with no class score this high are dropped
    low_latency: bool  # the client has no other request in flight


class InferenceResult(msgspec.Struct, frozen=True):
    """The network's output for one `InferenceRequest`."""

    candidates: Candidates  # (candidate_count, 4 + class_count), with boxes in input pixels
    inference_seconds: float  # of the whole batch
