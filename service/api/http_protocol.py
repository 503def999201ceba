"""Extensions of uvicorn's server and httptools protocol. No other module uses its internals.

The pure-Python protocol is too slow: under overload, refusing requests starves accepted ones.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.api.connections import ConnectionManager
from service.api.context import CONNECTION_CLOSED_KEY
from service.settings import ServeSettings

MAX_HEADER_BYTES = 64 << 10
MAX_HEADER_COUNT = 512
MAX_PIPELINED_REQUESTS = 64
KEEP_ALIVE_SECONDS = 75  # longer than proxies keep idle connections, so that they close first


class WriteCoalescingTransport:
    """A transport that sends a response's headers and body in one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pending = transport, list[bytes]()
        self.is_closing = transport.is_closing  # called for every request, so not via __getattr__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pending.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self._transport.is_closing():
            self._transport.write(b"".join(pending))


class HttpProtocol(HttpToolsProtocol):
    """Adds deadlines of `timeout` seconds and limits, ignores Upgrade, and reports disconnects."""

    def __init__(self, *args: Any, timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout = timeout
        self._header_byte_count = 0  # received since the last complete header block or body chunk
        self._is_receiving = True  # a new connection owes its first request
        self.phase_start_time = monotonic()

    @property
    def is_processing(self) -> bool:
        return self._has_active_request and not self._is_receiving and not self.unsent_bytes

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def get_expired_phase(self, now: float) -> str | None:
        elapsed = now - self.phase_start_time
        if elapsed <= min(self._timeout, KEEP_ALIVE_SECONDS):
            return None
        if self.unsent_bytes:
            return "write" if elapsed > self._timeout else None
        if self._has_active_request:  # the application has deadlines for the body and the result
            return None
        if self._is_receiving:
            return "read" if elapsed > self._timeout else None
        return "idle" if elapsed > KEEP_ALIVE_SECONDS else None

    def abort(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, WriteCoalescingTransport(transport)))
        self._closed = self.loop.create_future()
        self.app_state = {CONNECTION_CLOSED_KEY: self._closed}  # copied into each request's scope

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set_result(None)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._header_byte_count += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError:
            self.send_400_response(
                "the request is not valid HTTP, or exceeds a limit on headers or pipelining"
            )
        else:
            if self._header_byte_count > MAX_HEADER_BYTES:
                self.send_400_response(f"the headers are over {MAX_HEADER_BYTES >> 10} KiB")

    def _feed(self, data: bytes | memoryview) -> bytes:
        """Parse `data`, and return what has to be parsed again.

        The parser stops at an Upgrade header, which Java's client and `curl --http2` send, and
        would lose the body. Such a request is parsed again without that header.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving, self._parsed_header_bytes = True, 0
        if not self.unsent_bytes:  # further requests must not postpone the write deadline
            self.phase_start_time = monotonic()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._parsed_header_bytes += len(name) + len(value)
        if len(self.headers) >= MAX_HEADER_COUNT or self._parsed_header_bytes > MAX_HEADER_BYTES:
            raise ValueError  # which the parser reports as its own error
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT" or len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ValueError  # which the parser reports as its own error
        self._header_byte_count = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_receiving = False
            super().on_message_complete()
            if not self.pipeline:  # a large body pauses reading, which would hide a disconnect
                self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self.phase_start_time = monotonic()
        super().on_response_complete()


class HttpServer(uvicorn.Server):
    """Serves `app` on `listener`.

    Args:
        on_drain: Called when SIGTERM or SIGINT arrives.
        should_continue: Polled ten times a second. The server shuts down if it returns False.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        settings: ServeSettings,
        on_drain: Callable[[], None],
        should_continue: Callable[[], bool],
    ) -> None:
        self._listener, self._timeout = listener, settings.timeout
        self._on_drain, self._should_continue = on_drain, should_continue
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.drain_delay,
            timeout_graceful_shutdown=round(2 * settings.timeout) + 1,  # upload, then result
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        protocol_factory = partial(
            HttpProtocol, self.config, self.server_state, {}, timeout=self._timeout
        )
        connections = cast(set[HttpProtocol], self.server_state.connections)
        manager = ConnectionManager(self._listener, protocol_factory, connections)
        self.servers.append(cast(asyncio.Server, manager))  # uvicorn closes it after the lame duck

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._on_drain()
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self._should_continue()
