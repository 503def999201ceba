"""A process supervisor: it forks children, replaces those that die or hang, and stops them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from model.errors import YolodError
from service.logging_config import restart_logging

HEARTBEAT = b""  # a child sends this once it has started; any other message is a fatal error
START_SERVING = b""  # the only message from the supervisor
RESTART_TIMEOUT = 600  # seconds for a replacement to start
POLL_INTERVAL = 0.25

logger = logging.getLogger("yolod")


class SupervisorChannel:
    """A child's end of the pipe to its supervisor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.is_alive = True  # whether the supervisor is still running

    def report_started(self) -> None:
        """Report a successful start, then keep sending heartbeats from the running event loop."""
        self._send_heartbeat()

    def wait_until_serving(self) -> None:
        """Block until every child has reported its start."""
        self._connection.recv_bytes()

    def _send_heartbeat(self) -> None:
        try:
            self._connection.send_bytes(HEARTBEAT)
        except OSError:
            self.is_alive = False
        else:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self._send_heartbeat)


@dataclass(frozen=True)
class ProcessSpec:
    """A child to keep running."""

    name: str
    # Runs in the child. It raises `YolodError` for a failure that a restart would not fix.
    target: Callable[[SupervisorChannel], None]
    drains: bool  # whether it exits by itself after SIGTERM; the others are killed afterward


@dataclass
class _Child:
    spec: ProcessSpec
    process: BaseProcess
    connection: Connection
    has_started: bool = False
    silent_seconds: float = 0  # since its last message


class Supervisor:
    """Runs a child for each of `specs`.

    Args:
        heartbeat_timeout: Seconds without a heartbeat after which a child is killed.
        on_started: Called once all children have first started, before any of them serves.
        on_reload: Called on SIGHUP, before that is forwarded to the children.
        on_child_exit: Called with a replaced child's name and pid. Returns more log fields.
    """

    def __init__(
        self,
        specs: Sequence[ProcessSpec],
        heartbeat_timeout: float,
        on_started: Callable[[], None],
        on_reload: Callable[[], None],
        on_child_exit: Callable[[str, int], dict[str, object]],
    ) -> None:
        self._specs, self._heartbeat_timeout = specs, heartbeat_timeout
        self._on_started, self._on_child_exit = on_started, on_child_exit
        self._children: dict[str, _Child] = {}
        self._is_serving, self._on_reload = False, on_reload
        # The children's standard error. Native libraries write to it, and must never block.
        self._stderr_reader, self._stderr_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        """Supervise until a signal raises an exception. Call `stop` afterward.

        The caller must have blocked SIGHUP. The children inherit that, and unblock it when ready.

        Raises:
            YolodError: If a child fails at the first start.
            SystemExit: With code 1, if a child has a fatal error later or cannot restart.
        """
        for spec in self._specs:
            self._start_child(spec)
        try:
            while True:
                start_time = time.monotonic()
                wait([child.connection for child in self._children.values()], POLL_INTERVAL)
                # Time during which the whole server was suspended does not count.
                elapsed = min(time.monotonic() - start_time, POLL_INTERVAL)
                self._log_child_output()
                if signal.sigtimedwait([signal.SIGHUP], 0):
                    self._reload()
                for child in list(self._children.values()):
                    child.silent_seconds += elapsed
                    self._poll_child(child)
        except YolodError as error:
            if not self._is_serving:
                raise
            logger.error("exiting: %s", error)
            sys.exit(1)

    def stop(self) -> None:
        """Let the children that drain finish their requests, then kill all."""
        children = self._children.values()
        draining = [c for c in children if c.spec.drains and c.has_started and self._is_serving]
        try:
            for child in draining:
                child.process.terminate()
            for child in draining:
                with suppress(EOFError, OSError):
                    while child.connection.poll(self._heartbeat_timeout):
                        child.connection.recv_bytes()
        finally:
            for child in children:
                child.process.kill()
                child.process.join()

    def _reload(self) -> None:
        self._on_reload()
        for child in self._children.values():
            assert child.process.pid is not None
            with suppress(ProcessLookupError):
                os.kill(child.process.pid, signal.SIGHUP)

    def _log_child_output(self) -> None:
        with suppress(BlockingIOError):
            if text := os.read(self._stderr_reader, 1 << 16).decode(errors="replace").strip():
                logger.warning("library output", extra={"fields": {"text": text}})

    def _start_child(self, spec: ProcessSpec) -> None:
        # The supervisor has no threads and has loaded no native library, so forking is safe.
        parent_connection, child_connection = multiprocessing.Pipe()
        inherited = [parent_connection, *(child.connection for child in self._children.values())]
        process = multiprocessing.get_context("fork").Process(
            target=_run_child,
            args=(spec, child_connection, inherited, self._stderr_writer),
            name=spec.name,
        )
        with child_connection:
            process.start()
        self._children[spec.name] = _Child(spec, process, parent_connection)

    def _poll_child(self, child: _Child) -> None:
        try:
            while child.connection.poll():
                if (message := child.connection.recv_bytes()) != HEARTBEAT:
                    raise YolodError(message.decode())
                child.silent_seconds = 0
                if not child.has_started:
                    self._handle_started(child)
        except (EOFError, ConnectionError):
            self._replace_child(child)
            return
        timeout = self._heartbeat_timeout if child.has_started else RESTART_TIMEOUT
        if self._is_serving and child.silent_seconds > timeout:
            logger.error("%s has not responded for %g s", child.spec.name, timeout)
            child.process.kill()
            self._replace_child(child)

    def _handle_started(self, child: _Child) -> None:
        child.has_started = True
        if self._is_serving:
            child.connection.send_bytes(START_SERVING)
        elif all(other.has_started for other in self._children.values()):
            self._on_started()
            self._is_serving = True
            for other in self._children.values():
                other.connection.send_bytes(START_SERVING)
                other.silent_seconds = 0

    def _replace_child(self, child: _Child) -> None:
        name, process = child.spec.name, child.process
        process.join()
        self._log_child_output()
        child.connection.close()
        if not child.has_started:  # its replacement would fail in the same way
            raise YolodError(f"{name} exited with code {process.exitcode} while starting")
        assert process.pid is not None
        fields = {"process": name, "pid": process.pid, "exit_code": process.exitcode}
        fields |= self._on_child_exit(name, process.pid)
        logger.error("replacing a process", extra={"fields": fields})
        self._start_child(child.spec)


def _run_child(
    spec: ProcessSpec, connection: Connection, inherited: list[Connection], stderr_descriptor: int
) -> None:
    os.dup2(stderr_descriptor, 2)
    restart_logging()
    os.setpgrp()  # Ctrl-C then reaches only the supervisor, which forwards it once
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may still write to a TTY
    # uvicorn handles SIGTERM while it serves. systemd also sends it to processes that do not drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for other_connection in inherited:
        other_connection.close()
    exit_code = 1
    try:
        spec.target(SupervisorChannel(connection))
        exit_code = 0
    except YolodError as error:
        connection.send_bytes(str(error).encode(errors="replace"))
    except EOFError:  # the supervisor exited during start-up
        pass
    except Exception:
        logger.exception("%s failed", spec.name)
    finally:
        logging.shutdown()
        os._exit(exit_code)  # a normal exit would wait for a hung engine thread
