"""Seeded fuzzing of `HttpProtocol` in this process, with arbitrary chunking of its input.

`check_stream` takes arbitrary bytes, so it also serves as a coverage-guided fuzz target.
"""

import asyncio
import random
import re
from functools import cache

import pytest
import uvicorn
from uvicorn.server import ServerState

from service.api.http_protocol import HttpProtocol
from tests.support.mutation import iter_mutations

POST = b"POST /a?b=%20 HTTP/1.1\r\nHost: x\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
SIZED_BODY = b"Content-Length: 5\r\n\r\nsized"
CHUNKED_BODY = b"Transfer-Encoding: chunked\r\n\r\n3;a=b\r\nchu\r\n4\r\nnked\r\n0\r\nA: b\r\n\r\n"
BODY_BY_REQUEST = {
    b"GET http://x/healthz HTTP/1.1\r\nHost: x\r\n\r\n": b"",
    POST + SIZED_BODY: b"sized",
    POST + CHUNKED_BODY: b"chunked",
    POST + UPGRADE + SIZED_BODY: b"sized",
    POST + UPGRADE + CHUNKED_BODY: b"chunked",
    POST + b"Expect: 100-continue\r\n" + SIZED_BODY: b"sized",
    b"POST /refuse HTTP/1.1\r\nHost: x\r\n" + SIZED_BODY: b"refused",
}
STREAM_SEEDS = [
    *BODY_BY_REQUEST,
    b"".join(BODY_BY_REQUEST),
    b"HEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nCONNECT x:1 HTTP/1.1\r\n\r\n",
    POST + UPGRADE + b"Connection: close\r\n" + SIZED_BODY + POST + SIZED_BODY,
]


class FakeTransport(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self.protocol, self.output = protocol, b""
        self.is_closed = self.is_paused = False

    def write(self, data):
        self.output += data

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def is_closing(self):
        return self.is_closed

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    abort = close


async def echo_body(scope, receive, send):
    """Respond with the body in angle brackets, or without reading it on /refuse."""
    body, more_body = (b"refused", False) if scope["path"] == "/refuse" else (b"", True)
    while more_body:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        body, more_body = body + message["body"], message["more_body"]
    headers = [(b"content-length", b"%d" % (len(body) + 2))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"<%b>" % body})


@cache
def get_config():
    return uvicorn.Config(echo_body, ws="none", log_config=None, access_log=False)


async def run_event_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


async def exchange_bytes(stream, rng):
    """Feed `stream` in random chunks, disconnect, and return the output. Checks for leaks."""
    state = ServerState()
    protocol = HttpProtocol(get_config(), state, {}, timeout=30)
    transport = FakeTransport(protocol)
    protocol.connection_made(transport)
    max_chunk_size = rng.choice([3, 30, 300, 300_000])
    while stream and not transport.is_closed:
        chunk_size = rng.randint(1, max_chunk_size)
        protocol.data_received(stream[:chunk_size])
        stream = stream[chunk_size:]
        await run_event_loop(rng.choice([0, 0, 1, 3]))
        for _ in range(200):
            if transport.is_closed or not transport.is_paused:
                break
            await run_event_loop(1)
        else:
            raise AssertionError("reading was never resumed")
    await run_event_loop(20)
    transport.close()
    await run_event_loop(8)
    assert not state.connections
    assert not state.tasks, "a request outlived its connection"
    return transport.output


async def check_stream(stream):
    output = await exchange_bytes(stream, random.Random(stream))
    assert not output or output.startswith((b"HTTP/1.1 100", b"HTTP/1.1 200", b"HTTP/1.1 400"))


@pytest.fixture
def runner(caplog):
    """An event loop. The test fails if a callback or a request logs an error."""
    with asyncio.Runner() as runner:
        yield runner
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


def test_pipelined_requests_get_their_responses_with_any_chunking(runner):
    rng = random.Random(0)
    for _ in range(200):
        requests = rng.choices(list(BODY_BY_REQUEST), k=rng.randint(1, 5))
        output = runner.run(exchange_bytes(b"".join(requests), rng))
        assert re.findall(rb"<(\w*)>", output) == [BODY_BY_REQUEST[request] for request in requests]


def test_mutated_stream_raises_no_error_and_leaks_no_request(runner):
    for stream in iter_mutations(STREAM_SEEDS, 1000):
        runner.run(check_stream(stream))
