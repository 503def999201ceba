"""The life cycle of a request that runs the model: admission, upload, deadline and release."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter

from fastapi import Request
from pydantic import ByteSize
from starlette.requests import ClientDisconnect

from model.errors import ImageError, ImageTooLargeError, RegionError, UnsupportedImageError
from model.processing.tiling import count_tiles
from model.types import PostprocessParams
from service import metrics
from service.api.admission import Reservation, record_drop
from service.api.body import SMALL_BODY_BYTES, check_body_size, read_body
from service.api.content_encoding import iter_decompressed, needs_decoding
from service.api.errors import CLIENT_CLOSED_REQUEST
from service.api.middleware import get_stage_durations
from service.api.state import get_app_state
from service.api.uploads import UPLOAD_HINT
from service.inference.client import DetectionResult, EngineClient

# The key in a request's ASGI state of a future that completes when its connection closes.
CONNECTION_CLOSED_KEY = "connection_closed"


class RequestContext:
    """One admitted request, with its body and its `reservation`."""

    def __init__(
        self, request: Request, client: EngineClient, reservation: Reservation, body: bytes
    ) -> None:
        self.reservation = reservation
        self._request, self._client, self._body = request, client, body
        self._has_tile_permits = False

    async def decompress_body(self, encoding: str, limit: ByteSize) -> None:
        """Undo the Content-Encoding `encoding`. Raises `HTTPException`, with 413 over `limit`."""
        chunks, buffer = iter_decompressed(self._body, encoding), io.BytesIO()
        while (chunk := await self._client.executor.run(partial(next, chunks, None))) is not None:
            check_body_size(buffer.tell() + len(chunk), limit)
            self.reservation.reserve_bytes(len(chunk))
            buffer.write(chunk)
        self._body = buffer.getvalue()

    async def parse_body[Value](self, parser: Callable[[bytes, str], Value]) -> Value:
        """Apply `parser` to the body and its content type, and drop the reference to the body."""
        body, self._body = self._body, b""
        parse = partial(parser, body, self._request.headers.get("content-type", ""))
        if len(body) <= SMALL_BODY_BYTES:
            return parse()
        return await self._client.executor.run(parse, len(body))

    def admit_tiles(self, params: PostprocessParams, image_count: int = 1) -> int | None:
        """Reserve the tiles of `image_count` images, and return how many may be detected at once.

        Returns None, for no limit, without tiles. Raises as `Reservation.acquire_tiles` does.
        """
        if params.tiles == 1:
            return None
        self._has_tile_permits = True
        tile_bytes = 3 * max(width * height for width, height in self._client.info.config.shapes)
        return self.reservation.acquire_tiles(image_count, count_tiles(params.tiles), tile_bytes)

    async def detect(self, image: bytes, params: PostprocessParams) -> DetectionResult:
        """Call `EngineClient.detect`, and record its result in the metrics.

        A request of several images calls `admit_tiles` first.
        """
        if not self._has_tile_permits:
            self.admit_tiles(params)
        try:
            result = await self._client.detect(image, params)
        except (ImageTooLargeError, RegionError):
            raise
        except ImageError as error:
            # The usual cause is curl's -d, which strips NULs and line ends, or a missing @.
            if isinstance(error, UnsupportedImageError) or b"\0" not in image:
                raise type(error)(f"{error}; {UPLOAD_HINT}") from None
            raise
        self.record_durations(result.stage_durations)
        classes = self._client.info.config.classes
        for class_id in result.detections.class_ids.tolist():
            metrics.get_labeled_metric(
                metrics.detections, classes[class_id], self._client.info.name
            ).inc()
        return result

    def record_durations(self, durations: dict[str, float]) -> None:
        """Record seconds by stage. Server-Timing shows each stage's maximum over the images."""
        max_durations = get_stage_durations(self._request.scope)
        for stage, duration in durations.items():
            metrics.get_labeled_metric(
                metrics.stage_seconds, stage, self._client.info.name
            ).observe(duration)
            max_durations[stage] = max(duration, max_durations.get(stage, 0))


@asynccontextmanager
async def limit_upload_time(timeout: float) -> AsyncIterator[None]:
    """Turn a disconnect during the block into a 499, and `timeout` seconds into a 408."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise record_drop("upload_timeout", 408, f"the upload took over {timeout:g} s") from None
    except ClientDisconnect:
        raise _record_disconnect() from None


@asynccontextmanager
async def admit_request(request: Request, client: EngineClient) -> AsyncIterator[RequestContext]:
    """Read the body, then run the block on `client` until it ends, times out or is disconnected.

    Raises:
        HTTPException: As `read_body` and `limit_upload_time` do, 503 if the queue is full, 504
            after `--timeout` seconds in the block, or 499 on a disconnect.
    """
    state, start_time = get_app_state(request), perf_counter()
    limit, timeout = state.settings.max_upload, state.settings.timeout
    declared_size = int(request.headers.get("content-length", 0))
    check_body_size(declared_size, limit)
    encoding = request.headers.get("content-encoding", "")
    is_compressed = bool(encoding) and needs_decoding(encoding)
    state.admission.check_capacity(1, declared_size)
    reservation = Reservation(state.admission)
    connection_closed = request.scope["state"][CONNECTION_CLOSED_KEY]

    def expire_deadline(_: object) -> None:
        if is_running and not deadline.expired():
            deadline.reschedule(0)

    try:
        async with limit_upload_time(timeout):
            context = RequestContext(
                request,
                client,
                reservation,
                await read_body(request, declared_size, limit, reservation),
            )
        context.record_durations({"upload": perf_counter() - start_time})
        # Acquire the permit after reading the body, so slow uploads do not count against max_queue.
        reservation.acquire_permits(1)
        async with asyncio.timeout(timeout) as deadline:
            is_running = True
            connection_closed.add_done_callback(expire_deadline)
            if is_compressed:
                await context.decompress_body(encoding, limit)
            yield context
    except TimeoutError:
        if connection_closed.done():
            raise _record_disconnect() from None
        raise record_drop("deadline", 504, f"no result was ready within {timeout:g} s") from None
    finally:
        is_running = False
        connection_closed.remove_done_callback(expire_deadline)
        reservation.release()


def _record_disconnect() -> Exception:
    return record_drop("disconnect", CLIENT_CLOSED_REQUEST, "the client closed the connection")
