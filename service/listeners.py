"""The listening sockets: one for each HTTP worker, on a port that no other server shares."""

import socket

from model.errors import YolodError

BACKLOG = 4096
KERNEL_TIMEOUT_MARGIN_MS = (
    2000  # so that the server's own write deadline, which is counted, is first
)


class Listeners:
    """Binds `count` sockets to `host` and `port`. They refuse connections until `listen`.

    `timeout` is the seconds for which sent data may stay unacknowledged.

    Raises:
        YolodError: If the address is invalid, or another server is listening on it.
    """

    def __init__(self, host: str, port: int, count: int, timeout: float) -> None:
        self._host, self._port, self._timeout = host, port, timeout
        self.sockets = [self._bind(reuse_port=False)]
        self._port = self.sockets[0].getsockname()[1]
        if count > 1:  # with SO_REUSEPORT, the kernel distributes connections among the sockets
            self.close()
            self.sockets = [self._bind(reuse_port=True) for _ in range(count)]

    def listen(self) -> None:
        """Start accepting connections. Raises `YolodError` if another server has started first."""
        # SO_REUSEPORT would join another server's sockets. A bind without it fails if any listens.
        self._bind(reuse_port=False).close()
        for listener in self.sockets:
            # Accepted sockets inherit this: the kernel drops a response that a client never reads.
            milliseconds = round(self._timeout * 1000) + KERNEL_TIMEOUT_MARGIN_MS
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            listener.listen(BACKLOG)

    def close(self) -> None:
        """Close this process's copies of the sockets."""
        for listener in self.sockets:
            listener.close()

    def _bind(self, *, reuse_port: bool) -> socket.socket:
        listener = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
        try:
            listener.bind((self._host, self._port))
        except OSError as error:
            listener.close()
            raise YolodError(f"cannot listen on {self._host}:{self._port}: {error}") from error
        return listener
