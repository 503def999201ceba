"""A minimal HTTP client with no task per request, since it shares the server's cores."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from typing import cast

HOST = "127.0.0.1"
CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: (\d+)")
NO_RESPONSE = (0, b"")  # the connection failed or was closed first

Response = tuple[int, bytes]  # status code, body
ResponseCallback = Callable[[Response], object]


def build_request(route: str, body: bytes, content_type: str = "application/octet-stream") -> bytes:
    """Serialize a POST of `body` to `route`."""
    headers = f"Host: soak\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return f"POST {route} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


class HttpConnection(asyncio.Protocol):
    """Sends one request at a time, and joins `idle_connections` after each response."""

    def __init__(self, idle_connections: "deque[HttpConnection]") -> None:
        self._idle_connections, self._received = idle_connections, b""
        self._on_response: ResponseCallback | None = None

    def send_request(self, request: bytes, on_response: ResponseCallback) -> None:
        self._on_response = on_response
        self.transport.write(request)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._complete_request(NO_RESPONSE)

    def data_received(self, data: bytes) -> None:
        self._received += data
        headers, _, body = self._received.partition(b"\r\n\r\n")
        if (length := CONTENT_LENGTH_PATTERN.search(headers)) and len(body) == int(length[1]):
            self._received = b""
            if b"connection: close" not in headers:
                self._idle_connections.append(self)
            self._complete_request((int(headers[9:12]), body))

    def _complete_request(self, response: Response) -> None:
        on_response, self._on_response = self._on_response, None
        if on_response:
            on_response(response)


class HttpClient:
    """A pool of connections to `port` on loopback, which grows as needed."""

    def __init__(self, port: int) -> None:
        self._port, self._idle_connections = port, deque[HttpConnection]()
        self._connections: list[HttpConnection] = []

    async def send_request(self, request: bytes, on_response: ResponseCallback) -> None:
        """Send `request` without waiting for its response."""
        while self._idle_connections:
            connection = self._idle_connections.popleft()
            if not connection.transport.is_closing():
                break
        else:
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: HttpConnection(self._idle_connections), HOST, self._port
            )
            self._connections.append(connection)
        connection.send_request(request, on_response)

    async def fetch_response(self, request: bytes) -> Response:
        """Send `request`, and return its response or `NO_RESPONSE`."""
        responses = asyncio.Queue[Response]()
        await self.send_request(request, responses.put_nowait)
        return await responses.get()

    def close(self) -> None:
        for connection in self._connections:
            connection.transport.abort()
