"""The engine process's side of the IPC: it feeds the requests of all workers to one batcher."""

import asyncio
import mmap
import os
import socket
from functools import partial
from pathlib import Path
from weakref import WeakSet

import numpy as np

from model.errors import InferenceError
from model.processing.preprocessing import EncodedJpeg, compute_geometry
from model.types import ImageArray
from service.inference.engine_core import EngineCore
from service.inference.ipc_protocol import (
    ERROR_TYPES,
    Cancel,
    Failure,
    Hello,
    MessageProtocol,
    Replaced,
    Submit,
    Success,
    WorkerMessage,
)
from service.inference.messages import EngineDeadError, InferenceRequest, InferenceResult
from service.inference.registry import ModelRegistry

HANDSHAKE_TIMEOUT = 1  # seconds; a worker sends its descriptor right after it connects


class WorkerConnection(MessageProtocol[WorkerMessage]):
    """A connection from one HTTP worker. Its `memory` is unmapped once nothing refers to it."""

    def __init__(self, core: EngineCore, memory: mmap.mmap) -> None:
        super().__init__(WorkerMessage)
        self._core, self._memory = core, np.frombuffer(memory, np.uint8)
        self._pending: dict[int, asyncio.Future[InferenceResult]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.send(Hello(self._core.info))

    def retire(self, delay: float) -> None:
        """Ask the worker to reconnect, and close after `delay` seconds."""
        self.send(Replaced())
        self._loop.call_later(delay, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        del self._memory
        for future in self._pending.values():
            self._core.cancel(future)

    def message_received(self, message: WorkerMessage) -> None:
        if isinstance(message, Cancel):
            if future := self._pending.get(message.offset):
                self._core.cancel(future)
            return
        request = InferenceRequest(
            self._view_input(message), message.confidence, message.low_latency
        )
        try:
            future = self._pending[message.offset] = self._core.submit(request)
        except EngineDeadError as error:
            self._send_failure(message.offset, error)
        else:
            future.add_done_callback(partial(self._send_response, message.offset))

    def _view_input(self, message: Submit) -> ImageArray | EncodedJpeg:
        data = self._memory[message.offset : message.offset + message.byte_count]
        if message.jpeg_orientation is None:
            return data.reshape(message.size[1], message.size[0], 3)
        geometry = compute_geometry(message.size, self._core.info.config)
        return EncodedJpeg(data, message.jpeg_orientation, geometry)

    def _send_response(self, offset: int, future: asyncio.Future[InferenceResult]) -> None:
        del self._pending[offset]
        if error := InferenceError("cancelled") if future.cancelled() else future.exception():
            self._send_failure(offset, error)
        else:
            result = future.result()
            self.send(Success(offset, result.candidates.tobytes(), result.inference_seconds))

    def _send_failure(self, offset: int, error: BaseException) -> None:
        name = type(error).__name__
        self.send(Failure(offset, name if name in ERROR_TYPES else "InferenceError", str(error)))


class IpcServer:
    """Connects HTTP workers to the models of `registry`."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._connections = [WeakSet[WorkerConnection]() for _ in registry.cores]

    async def serve(self, listener: socket.socket) -> None:
        """Accept workers on the Unix socket `listener`, until this coroutine is cancelled."""
        listener.setblocking(False)
        while True:
            await self._open_connection((await asyncio.get_running_loop().sock_accept(listener))[0])

    def retire_connections(self, index: int) -> None:
        """Tell the workers that model number `index` has a new version, and later disconnect."""
        connections, self._connections[index] = self._connections[index], WeakSet()
        for connection in connections:
            connection.retire(self._registry.retirement_delay)

    async def _open_connection(self, unix_socket: socket.socket) -> None:
        unix_socket.settimeout(HANDSHAKE_TIMEOUT)
        try:
            (index,), (descriptor,), _, _ = socket.recv_fds(unix_socket, 1, 1)
        except (OSError, ValueError):  # the worker died or stalled; it reconnects if it can
            unix_socket.close()
            return
        core, memory = self._registry.cores[index], mmap.mmap(descriptor, 0)
        os.close(descriptor)
        loop = asyncio.get_running_loop()
        connection = WorkerConnection(core, memory)
        await loop.connect_accepted_socket(lambda: connection, unix_socket)
        if core is self._registry.cores[index]:
            self._connections[index].add(connection)
        else:
            connection.retire(self._registry.retirement_delay)


def bind_engine_socket(path: Path) -> socket.socket:
    """Listen on `path`, replacing the socket file of an earlier engine process."""
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)
