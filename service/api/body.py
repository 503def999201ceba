"""Reading a request body within the limits on its size and on upload memory."""

import io

from fastapi import Request
from pydantic import ByteSize
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from service.api.admission import Reservation
from service.api.uploads import UPLOAD_HINT

SMALL_BODY_BYTES = 256 << 10  # parsing this much takes less time than a switch to a thread
PEEKED_MESSAGE_KEY = "yolod.peeked_message"


def check_body_size(byte_count: int, limit: ByteSize) -> None:
    """Raise a 413 `HTTPException` if `byte_count` is over `limit`."""
    if byte_count > limit:
        raise HTTPException(413, f"the body is over the limit of {limit.human_readable()}")


async def peek_body(request: Request, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes from the start of the body, and keep them for `read_body`."""
    chunks, more_body = bytearray(), True
    while more_body and len(chunks) < byte_count:
        message = await _receive_body_message(request)
        chunks += message["body"]
        more_body = message["more_body"]
    request.scope[PEEKED_MESSAGE_KEY] = {"body": bytes(chunks), "more_body": more_body}
    return bytes(chunks[:byte_count])


async def read_body(
    request: Request, declared_size: int, limit: ByteSize, reservation: Reservation
) -> bytes:
    """Read the whole body, and add its bytes to `reservation` as they arrive.

    Args:
        declared_size: The Content-Length, or 0 for a chunked body.
        limit: The maximum size of the body.

    Raises:
        HTTPException: 400 if the body is empty, 413 over `limit`, 503 without upload memory.
        ClientDisconnect: If the client closes the connection first.
    """
    buffer, more_body = io.BytesIO(), True  # its `getvalue` does not copy
    while more_body:
        message = await _receive_body_message(request)
        chunk, more_body, offset = message["body"], message["more_body"], buffer.tell()
        check_body_size(offset + len(chunk), limit)
        reservation.reserve_bytes(len(chunk))
        if chunk and not offset and not more_body:
            return bytes(chunk)
        buffer.write(chunk)
        if offset <= SMALL_BODY_BYTES < buffer.tell():
            buffer = _preallocate_buffer(buffer, declared_size)
    if not buffer.tell():
        raise HTTPException(400, f"the body is empty; {UPLOAD_HINT}")
    return buffer.getvalue()


async def _receive_body_message(request: Request) -> Message:
    message = request.scope.pop(PEEKED_MESSAGE_KEY, None) or await request.receive()
    if message.get("type") == "http.disconnect":
        raise ClientDisconnect
    return message


def _preallocate_buffer(buffer: io.BytesIO, size: int) -> io.BytesIO:
    """Copy `buffer` into one of its final `size`, since repeated growth fragments the heap.

    Unwritten pages cost nothing, but the first write may map a huge page. So this is done only
    after `SMALL_BODY_BYTES` have arrived.
    """
    preallocated = io.BytesIO(bytes(size))
    preallocated.write(buffer.getvalue())
    return preallocated
