"""Clients that misbehave until they are cancelled: they stall, never read or send large images."""

import asyncio
import io
import itertools
import random
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from time import monotonic

from PIL import Image

from benchmarks.soak.client import HOST, HttpClient, build_request
from benchmarks.soak.traffic import Case, ResponseStats, iter_ticks

# The server's counters for this route are not checked, since these clients see no status code.
FAULT_ROUTE = "/v1/annotate"
LARGE_PNG_SIZE = (10_000, 7_500)
LARGE_PNG_CONNECTION_COUNT = 16
ABANDONED_UPLOAD_BYTES = 53_000_000
STALLED_BURST_SIZE = 200
STALLED_REQUESTS = [
    b"",
    b"POST /v1/det",
    build_request(FAULT_ROUTE, bytes(10_000))[:5000],
    f"POST {FAULT_ROUTE} HTTP/1.1\r\nContent-Length: {1 << 40}\r\n\r\n".encode(),  # gets a 413
]


def create_large_png(image: bytes) -> bytes:
    """Enlarge `image` to 75 megapixels, in uniform blocks, so that the file stays small."""
    thumbnail = Image.open(io.BytesIO(image)).convert("RGB").resize((200, 150))
    return _encode_image(thumbnail.resize(LARGE_PNG_SIZE, Image.Resampling.NEAREST), "PNG")


def build_batch_request(image: bytes) -> bytes:
    """Serialize a batch of one `image`, whose route has other counters than the small requests'."""
    body = b"--large-png\r\n\r\n%b\r\n--large-png--\r\n" % image
    return build_request("/v1/detect/batch", body, "multipart/form-data; boundary=large-png")


async def send_large_pngs(port: int, case: Case, stats: ResponseStats) -> None:
    """Keep `LARGE_PNG_CONNECTION_COUNT` requests of `case` in flight, and record the responses."""

    async def send_repeatedly() -> None:
        with closing(HttpClient(port)) as client:
            while True:
                stats.record_response(case, monotonic(), await client.fetch_response(case.request))
                await asyncio.sleep(0.5)

    await asyncio.gather(*(send_repeatedly() for _ in range(LARGE_PNG_CONNECTION_COUNT)))


class FaultyClients:
    """Stalled connections, unread responses and abandoned uploads of `large_png`."""

    def __init__(self, port: int, large_png: bytes) -> None:
        self._port = port
        # Under 4 megapixels, so that it does not time out behind the large PNGs.
        noise = Image.frombytes("RGB", (2200, 1800), random.Random(0).randbytes(2200 * 1800 * 3))
        self._unread_request = build_request(FAULT_ROUTE, _encode_image(noise, "JPEG"))
        padded_png = large_png.ljust(ABANDONED_UPLOAD_BYTES, b"\0")
        self._abandoned_request = memoryview(build_request(FAULT_ROUTE, padded_png))
        self.stalled_durations: list[float] = []  # until the server or the cancellation closed it
        self.unread_count = self.abandoned_count = 0

    async def run(self) -> None:
        """Start an unread response and an abandoned upload every 2 s, and a burst every 10 s."""
        tick_indices = itertools.count()
        async with asyncio.TaskGroup() as tasks:
            async for _ in iter_ticks(0.5):
                index = next(tick_indices)
                tasks.create_task(self._leave_response_unread())
                tasks.create_task(self._abandon_upload(is_complete=index % 2 == 0))
                if index % 5 == 0:
                    for data in STALLED_REQUESTS * (STALLED_BURST_SIZE // len(STALLED_REQUESTS)):
                        tasks.create_task(self._stall_connection(data))

    async def _stall_connection(self, data: bytes) -> None:
        start_time = monotonic()
        try:
            with _create_socket() as connection:
                await self._connect_and_send(connection, data)
                while await asyncio.get_running_loop().sock_recv(connection, 4096):
                    pass
        finally:
            self.stalled_durations.append(monotonic() - start_time)

    async def _leave_response_unread(self) -> None:
        """Read only the status code. The socket stays open, so only the server can free memory."""
        async for _ in iter_ticks(2, 2):  # retry, since most requests are refused
            with _create_socket() as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                await self._connect_and_send(connection, self._unread_request)
                if await asyncio.get_running_loop().sock_recv(connection, 12) == b"HTTP/1.1 200":
                    self.unread_count += 1
                    await asyncio.Event().wait()

    async def _abandon_upload(self, is_complete: bool) -> None:
        request = self._abandoned_request
        with _create_socket() as connection:
            await self._connect_and_send(connection, request if is_complete else request[:-1])
            await asyncio.sleep(0.25)
        self.abandoned_count += 1

    async def _connect_and_send(self, connection: socket.socket, data: bytes | memoryview) -> None:
        loop = asyncio.get_running_loop()
        await loop.sock_connect(connection, (HOST, self._port))
        await loop.sock_sendall(connection, data)


@contextmanager
def _create_socket() -> Iterator[socket.socket]:
    """A non-blocking socket. The block ends without an error if the server resets it."""
    with socket.socket() as connection, suppress(ConnectionResetError, BrokenPipeError):
        connection.setblocking(False)
        yield connection


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()
