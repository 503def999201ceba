"""Logs on standard error: JSON lines, or plain ones on a terminal. Logging never blocks."""

import json
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from traceback import format_exception
from typing import NamedTuple

MAX_QUEUED_ENTRIES = 4096
WRITE_INTERVAL = 0.02  # seconds; a busy server then writes many lines per thread switch
FLUSH_TIMEOUT = 1

logger = logging.getLogger("yolod")


class LogEntry(NamedTuple):
    time: float
    level: str
    message: str
    fields: Mapping[str, object]


def format_json_line(entry: LogEntry) -> str:
    """Format `entry` as one line of ASCII JSON."""
    timestamp = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds")
    return json.dumps(
        {"time": timestamp, "level": entry.level, "message": entry.message, **entry.fields}
    )


def format_terminal_line(entry: LogEntry) -> str:
    """Format `entry` for a person, with control characters escaped."""
    timestamp = time.strftime("%H:%M:%S", time.localtime(entry.time))
    fields = [f"{name}={value}" for name, value in entry.fields.items() if name != "exception"]
    first_line = " ".join([timestamp, entry.level, entry.message, *fields])
    lines = [first_line, *str(entry.fields.get("exception", "")).splitlines()]
    return "\n".join(line.encode("unicode_escape").decode() for line in lines)


class BackgroundHandler(logging.Handler):
    """Writes to `descriptor` from a thread, and calls `on_drop` for each line that is lost."""

    def __init__(self, descriptor: int, on_drop: Callable[[], None]) -> None:
        super().__init__()
        self.descriptor, self._on_drop = descriptor, on_drop
        self._format_line = format_terminal_line if os.isatty(descriptor) else format_json_line
        self._entries: deque[LogEntry] = deque()
        self._has_entries, self._is_writing = threading.Event(), False
        self._thread: threading.Thread | None = None  # started late, so that a fork has none

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        if record.exc_info:
            fields = {**fields, "exception": "".join(format_exception(*record.exc_info)).strip()}
        self.enqueue(
            LogEntry(record.created, record.levelname.lower(), record.getMessage(), fields)
        )

    def enqueue(self, entry: LogEntry) -> None:
        """Queue `entry` for writing, or drop it if `MAX_QUEUED_ENTRIES` are waiting."""
        if len(self._entries) >= MAX_QUEUED_ENTRIES:
            self._on_drop()
            return
        self._entries.append(entry)
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_entries, name="log", daemon=True)
            self._thread.start()
        if not self._has_entries.is_set():
            self._has_entries.set()

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_TIMEOUT
        while (self._entries or self._is_writing) and time.monotonic() < deadline:
            if not (self._thread and self._thread.is_alive()):  # it belongs to the parent process
                return
            time.sleep(WRITE_INTERVAL)

    def _write_entries(self) -> None:
        while self._has_entries.wait():
            self._has_entries.clear()
            self._is_writing, chunk = True, b""
            while self._entries:
                line = f"{self._format_line(self._entries.popleft())}\n".encode()
                if len(chunk) + len(line) > select.PIPE_BUF:  # or processes' lines could interleave
                    self._write(chunk)
                    chunk = b""
                chunk += line
            self._write(chunk)
            self._is_writing = False
            time.sleep(WRITE_INTERVAL)

    def _write(self, chunk: bytes) -> None:
        with suppress(OSError):  # a closed pipe or a full disk
            while chunk:
                chunk = chunk[os.write(self.descriptor, chunk) :]
        for _ in range(chunk.count(b"\n")):
            self._on_drop()


def configure_logging(level: str) -> None:
    """Log yolod's records from `level`, and other libraries' errors, to standard error."""
    _install_handler(BackgroundHandler(os.dup(2), lambda: None))
    logger.setLevel(level.upper())


def restart_logging(on_drop: Callable[[], None] = lambda: None) -> None:
    """Give a forked process a queue and a thread of its own, for the same destination."""
    (handler,) = logging.root.handlers
    assert isinstance(handler, BackgroundHandler)
    _install_handler(BackgroundHandler(handler.descriptor, on_drop))


def _install_handler(handler: BackgroundHandler) -> None:
    # Libraries warn about malformed requests, and may quote the body. Clients get a 4xx instead.
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)


def log_request(fields: Mapping[str, object]) -> None:
    """Log a request's `fields` at level info, without the cost of a `LogRecord`."""
    if logger.isEnabledFor(logging.INFO):
        for handler in logging.root.handlers:
            if isinstance(handler, BackgroundHandler):
                handler.enqueue(LogEntry(time.time(), "info", "request", fields))
