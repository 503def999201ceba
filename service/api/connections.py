"""Accepting connections, and the bounds on their number, their phases and their unsent bytes."""

import asyncio
import heapq
import resource
import socket
from collections.abc import Callable, Collection
from time import monotonic
from typing import Protocol

from service import metrics

MAX_CONNECTIONS = 4096
RESERVED_DESCRIPTORS = 128  # for static files, metric files, IPC and the connections being accepted
MAX_ACCEPT_BATCH = 64
MAX_UNSENT_BYTES = 256 << 20
SWEEP_INTERVAL = 0.25  # seconds


class Connection(Protocol):
    """What a `ConnectionManager` needs to know about a connection. Times are `monotonic()`."""

    phase_start_time: float  # when it started to idle, to receive a request, or to send a response

    @property
    def is_processing(self) -> bool:
        """Whether it has a complete request and waits for the server, not for its client."""

    @property
    def unsent_bytes(self) -> int:
        """The response bytes that the kernel has not taken yet."""

    def get_expired_phase(self, now: float) -> str | None:
        """Return the name of the current phase if that is past its deadline."""

    def abort(self) -> None:
        """Close at once, and discard unsent data."""


def get_connection_limit() -> int:
    """Raise the soft descriptor limit as far as needed, and return the connections that fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(MAX_CONNECTIONS + RESERVED_DESCRIPTORS, hard_limit))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return min(MAX_CONNECTIONS, max(soft_limit // 4, soft_limit - RESERVED_DESCRIPTORS))


class ConnectionManager:
    """Accepts on `listener` until `close`, and keeps enforcing the bounds after that.

    Args:
        protocol_factory: Creates the protocol of each accepted connection.
        connections: The open connections. The protocols add and remove themselves.
    """

    def __init__(
        self,
        listener: socket.socket,
        protocol_factory: Callable[[], asyncio.Protocol],
        connections: Collection[Connection],
    ) -> None:
        self._listener, self._protocol_factory = listener, protocol_factory
        self._connections, self._limit = connections, get_connection_limit()
        self._opening_tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        # The event loop's own server accepts one connection per iteration. When the iterations are
        # long, a probe then waits behind a burst of connections for many seconds.
        self._loop.add_reader(listener, self._accept_connections)
        self._sweep()

    def close(self) -> None:
        """Stop accepting."""
        self._loop.remove_reader(self._listener)
        self._listener.close()

    async def wait_closed(self) -> None:
        """Wait until the accepted connections have their protocols."""
        await asyncio.gather(*self._opening_tasks)

    def _accept_connections(self) -> None:
        # Up to the limit, and then a bounded batch more, for which others are evicted.
        open_count = len(self._connections) + len(self._opening_tasks)
        for _ in range(self._limit + MAX_ACCEPT_BATCH - open_count):
            try:
                client_socket, _ = self._listener.accept()
            except OSError:  # the backlog is empty, or descriptors or memory are exhausted
                break
            task = self._loop.create_task(self._open_connection(client_socket))
            self._opening_tasks.add(task)
            task.add_done_callback(self._opening_tasks.discard)
        excess_count = len(self._connections) + len(self._opening_tasks) - self._limit
        if excess_count > 0:  # evict those that have waited longest for their clients
            waiting = [item for item in self._connections if not item.is_processing]
            for connection in heapq.nsmallest(excess_count, waiting, _get_phase_start_time):
                _abort(connection, "connection_limit")

    async def _open_connection(self, client_socket: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol_factory, client_socket)
        except OSError:  # the client has already reset the connection
            client_socket.close()

    def _sweep(self) -> None:
        self._loop.call_later(SWEEP_INTERVAL, self._sweep)
        now = monotonic()
        for connection in list(self._connections):
            if phase := connection.get_expired_phase(now):
                _abort(connection, f"{phase}_timeout")
        sending = [item for item in self._connections if item.unsent_bytes]
        unsent_bytes = sum(connection.unsent_bytes for connection in sending)
        for connection in sorted(sending, key=_get_phase_start_time):
            if unsent_bytes > MAX_UNSENT_BYTES:
                unsent_bytes -= connection.unsent_bytes
                _abort(connection, "response_memory")
        metrics.open_connections.set(len(self._connections))
        metrics.unsent_response_bytes.set(unsent_bytes)


def _get_phase_start_time(connection: Connection) -> float:
    return connection.phase_start_time


def _abort(connection: Connection, reason: str) -> None:
    metrics.closed_connections.labels(reason).inc()
    connection.abort()
