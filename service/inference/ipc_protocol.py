"""The messages between an HTTP worker and an engine process, and their framing.

Each pair has a Unix socket per model version. The worker first sends the model's index as one byte,
with the descriptor of its shared memory. After that, each frame is a 4-byte length and a
MessagePack list of messages. The worker writes each input to a slot of the shared memory, and
reuses the slot only after the engine's one response.
"""

import asyncio
import struct
from typing import Any, cast

import msgspec

from model.config import ModelConfig
from model.errors import GpuDecodeError, InferenceError
from model.types import Size
from service.inference.messages import EngineDeadError, EngineInfo

FRAME_HEADER = struct.Struct("<I")
ERROR_TYPES: dict[str, type[Exception]] = {
    error_type.__name__: error_type
    for error_type in (InferenceError, GpuDecodeError, EngineDeadError)
}


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Submit(_Message):
    """Run the input at `offset` of the shared memory. The offset also identifies the request."""

    offset: int
    byte_count: int
    size: Size  # of the pixels, or of the oriented JPEG
    jpeg_orientation: int | None  # None if the input is pixels
    confidence: float
    low_latency: bool


class Cancel(_Message):
    """Drop a request if it is still queued."""

    offset: int


class Hello(_Message):
    """The engine's first message."""

    info: EngineInfo


class Replaced(_Message):
    """A new connection would get a newer version of the model. This one works for a while yet."""


class Success(_Message):
    offset: int
    candidates: bytes  # float32, (candidate_count, 4 + class_count)
    inference_seconds: float


class Failure(_Message):
    """The response to a request that failed or was cancelled."""

    offset: int
    error_type: str  # a key of ERROR_TYPES
    detail: str


WorkerMessage = Submit | Cancel
EngineMessage = Hello | Replaced | Success | Failure

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda config: config.model_dump_json(by_alias=True))


class MessageProtocol[Incoming](asyncio.Protocol):
    """Sends the messages of one event loop iteration as one frame, and receives `incoming_type`."""

    def __init__(self, incoming_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(
            list[incoming_type], dec_hook=lambda _, text: ModelConfig.model_validate_json(text)
        )
        self._buffer = bytearray()
        self._outgoing: list[_Message] = []

    def message_received(self, message: Incoming) -> None:
        """Handle one `message` from the peer."""
        raise NotImplementedError

    def send(self, message: _Message) -> None:
        """Queue `message`. It is discarded if the connection has closed."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= FRAME_HEADER.size:
            end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            messages = self._decoder.decode(self._buffer[FRAME_HEADER.size : end])
            del self._buffer[:end]
            for message in messages:
                self.message_received(message)

    def _flush(self) -> None:
        payload, self._outgoing = _encoder.encode(self._outgoing), []
        if not self._transport.is_closing():
            self._transport.write(FRAME_HEADER.pack(len(payload)) + payload)
