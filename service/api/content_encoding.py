"""Incremental decompression of request bodies that have a Content-Encoding header."""

import zlib
from collections.abc import Generator, Iterator

from starlette.exceptions import HTTPException

MAX_CHUNK_BYTES = 256 << 10
INPUT_SLICE_BYTES = 32 << 10  # bounds the work per chunk for input that produces no output
MAX_GZIP_MEMBERS = 16_384  # bgzip writes one member per 64 KiB
GZIP_WBITS = 16 + zlib.MAX_WBITS


def needs_decoding(header: str) -> bool:
    """Whether a body with the Content-Encoding `header` is compressed.

    Raises:
        HTTPException: 415 unless `header` is empty, identity, gzip, x-gzip or deflate.
    """
    return bool(header) and _parse_encoding(header) != "identity"


def iter_decompressed(body: bytes, header: str) -> Iterator[bytes]:
    """Yield the decompressed `body` in chunks of 0 to `MAX_CHUNK_BYTES` bytes.

    Each chunk takes bounded time. The caller limits the total size.

    Args:
        header: A Content-Encoding for which `needs_decoding` is true.

    Raises:
        HTTPException: 400 if `body` is corrupt or truncated.
    """
    encoding, remaining = _parse_encoding(header), memoryview(body)
    is_gzip = encoding != "deflate"
    wbits = GZIP_WBITS if is_gzip else _get_deflate_wbits(body)
    try:
        for _ in range(MAX_GZIP_MEMBERS if is_gzip else 1):
            remaining = yield from _iter_stream(remaining, wbits)
            if not remaining:
                return
        cause = f"it has over {MAX_GZIP_MEMBERS} members" if is_gzip else "data follows its end"
    except zlib.error as error:
        cause = str(error).rpartition(": ")[2]
    except EOFError:
        cause = "it is truncated"
    raise HTTPException(400, f"the body is not valid for Content-Encoding {encoding}: {cause}")


def _parse_encoding(header: str) -> str:
    names = [name.strip() for name in header.lower().split(",")]
    encoding = ", ".join(name for name in names if name not in ("", "identity")) or "identity"
    if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
        raise HTTPException(
            415,
            f"Content-Encoding {header[:100]!r} is not supported; use gzip or deflate, or omit it",
            {"Accept-Encoding": "gzip, deflate"},
        )
    return encoding


def _get_deflate_wbits(body: bytes) -> int:
    """HTTP's deflate has a zlib header (RFC 1950), but .NET and PHP clients often omit it."""
    header = int.from_bytes(body[:2])
    has_zlib_header = header & 0x8F00 == 0x0800 and header % 31 == 0
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS


def _iter_stream(data: memoryview, wbits: int) -> Generator[bytes, None, memoryview]:
    """Yield the chunks of the first stream in `data`, and return the input that follows it."""
    decompressor, offset = zlib.decompressobj(wbits), 0
    while True:
        input_slice = data[offset : offset + INPUT_SLICE_BYTES]
        chunk = decompressor.decompress(input_slice, MAX_CHUNK_BYTES)
        yield chunk
        if decompressor.eof:
            return data[offset + len(input_slice) - len(decompressor.unused_data) :]
        if not input_slice and not chunk:
            raise EOFError
        offset += len(input_slice) - len(decompressor.unconsumed_tail)
