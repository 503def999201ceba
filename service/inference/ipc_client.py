"""The `EngineClient` whose engines run in other processes."""

import asyncio
import socket
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from model.processing.preprocessing import EncodedJpeg
from service.inference.client import EngineClient
from service.inference.executor import DecodeExecutor
from service.inference.ipc_protocol import (
    ERROR_TYPES,
    Cancel,
    EngineMessage,
    Failure,
    Hello,
    MessageProtocol,
    Replaced,
    Submit,
)
from service.inference.messages import (
    EngineDeadError,
    EngineInfo,
    InferenceRequest,
    InferenceResult,
)
from service.inference.served_models import ServedModels
from service.inference.shared_memory import SlotPool

RECONNECT_INTERVAL = 0.05  # seconds
SPARE_SLOT_COUNT = 256  # a cancelled request holds its slot until the engine responds


class EngineConnection(MessageProtocol[EngineMessage]):
    """A connection to one engine process, and its requests that have no response yet."""

    def __init__(self, slots: SlotPool) -> None:
        super().__init__(EngineMessage)
        self._slots = slots
        self.pending: dict[int, asyncio.Future[InferenceResult]] = {}
        loop = asyncio.get_running_loop()
        self.info: asyncio.Future[EngineInfo | None] = loop.create_future()  # None if it closes
        self.is_open = True
        self.outdated = asyncio.Event()  # set when it closes, or when its model is replaced

    async def infer(self, request: InferenceRequest) -> InferenceResult:
        """Copy the input of `request` to shared memory, and wait for the engine's response."""
        image, orientation = request.image, None
        if isinstance(image, EncodedJpeg):
            array, size, orientation = image.data, image.geometry.original_size, image.orientation
        else:
            array, size = image, (image.shape[1], image.shape[0])
        offset = self._slots.write(array)
        future: asyncio.Future[InferenceResult] = self._loop.create_future()
        self.pending[offset] = future
        self.send(
            Submit(offset, array.size, size, orientation, request.confidence, request.low_latency)
        )
        try:
            return await future
        finally:
            if self.pending.get(offset) is future:
                self.send(Cancel(offset))

    def message_received(self, message: EngineMessage) -> None:
        if isinstance(message, Hello):
            self._column_count = 4 + len(message.info.config.classes)
            self.info.set_result(message.info)
            return
        if isinstance(message, Replaced):
            self.outdated.set()
            return
        future = self.pending.pop(message.offset)
        self._slots.release(message.offset)
        if future.done():
            return
        if isinstance(message, Failure):
            future.set_exception(ERROR_TYPES[message.error_type](message.detail))
        else:
            values = np.frombuffer(message.candidates, np.float32)
            candidates = values.reshape(-1, self._column_count)
            future.set_result(InferenceResult(candidates, message.inference_seconds))

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self.outdated.set()
        if not self.info.done():
            self.info.set_result(None)
        for offset in list(self.pending):
            self.message_received(
                Failure(offset, EngineDeadError.__name__, "the engine process has exited")
            )


class IpcEngineClient(EngineClient):
    """Sends each request to the least loaded of the engine processes that hold its model."""

    def __init__(self, info: EngineInfo, executor: DecodeExecutor) -> None:
        super().__init__(info, executor)
        self._connections: list[EngineConnection] = []

    def add_connection(self, connection: EngineConnection) -> None:
        """Use `connection` too, until it closes."""
        self._connections = [*self._get_usable_connections(), connection]

    @property
    def fatal_error(self) -> None:
        return None  # the supervisor restarts an engine process, or else ends the server

    @property
    def is_ready(self) -> bool:
        return bool(self._get_usable_connections())

    async def _infer(self, request: InferenceRequest) -> InferenceResult:
        if not (connections := self._get_usable_connections()):
            raise EngineDeadError("the engine is restarting")
        return await min(connections, key=_rank_connection).infer(request)

    def _get_usable_connections(self) -> list[EngineConnection]:
        return [connection for connection in self._connections if connection.is_open]


def _rank_connection(connection: EngineConnection) -> tuple[bool, int]:
    return connection.outdated.is_set(), len(connection.pending)


class EngineConnector:
    """Keeps `models` connected to the engine processes, across their restarts and reloads."""

    def __init__(self, models: ServedModels, executor: DecodeExecutor, max_queue: int) -> None:
        self._models, self._executor = models, executor
        self._slots = SlotPool(2 * max_queue + SPARE_SLOT_COUNT)
        self._tasks: list[asyncio.Task[None]] = []

    async def connect(self, socket_paths: Sequence[Path], model_count: int) -> None:
        """Wait until each of `model_count` models is connected on each of `socket_paths`."""
        for index in range(model_count):
            for path in socket_paths:
                connection = await self._add_connection(path, index)
                self._tasks.append(asyncio.create_task(self._reconnect(path, index, connection)))

    async def _reconnect(self, path: Path, index: int, connection: EngineConnection) -> None:
        while await connection.outdated.wait():
            connection = await self._add_connection(path, index)

    async def _add_connection(self, path: Path, index: int) -> EngineConnection:
        connection, info = await _connect(path, index, self._slots)
        client = self._models.get_client(index)
        version = info.sha256, info.config
        if (
            not isinstance(client, IpcEngineClient)
            or (client.info.sha256, client.info.config) != version
        ):
            client = IpcEngineClient(info, self._executor)
            self._models.set_client(index, client)
        client.add_connection(connection)
        return connection


async def _connect(
    path: Path, model_index: int, slots: SlotPool
) -> tuple[EngineConnection, EngineInfo]:
    loop = asyncio.get_running_loop()
    while True:
        unix_socket = socket.socket(socket.AF_UNIX)
        unix_socket.setblocking(False)
        try:
            unix_socket.connect(str(path))
            socket.send_fds(unix_socket, [bytes([model_index])], [slots.descriptor])
        except OSError:  # the engine is starting or restarting
            unix_socket.close()
        else:
            _, connection = await loop.create_unix_connection(
                lambda: EngineConnection(slots), sock=unix_socket
            )
            if info := await connection.info:
                return connection, info
        await asyncio.sleep(RECONNECT_INTERVAL)
