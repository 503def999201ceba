"""A limit on the memory that concurrent decodes use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from model.errors import ImageTooLargeError
from model.types import Size


class MemoryBudget:
    """A thread-safe limit of `max_bytes`, for one image and for all concurrent decodes together."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._available_bytes = max_bytes
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int, image_size: Size) -> Iterator[None]:
        """Block until `byte_count` bytes are available, and hold them until the context exits.

        Raises:
            ImageTooLargeError: `byte_count` exceeds `max_bytes`. The message names `image_size`.
        """
        if byte_count > self._max_bytes:
            width, height = image_size
            raise ImageTooLargeError(
                f"decoding this {width}x{height} image needs {byte_count >> 20} MB, and the limit "
                f"is {self._max_bytes >> 20} MB; reduce its resolution, or use baseline JPEG"
            )
        with self._condition:
            self._condition.wait_for(lambda: self._available_bytes >= byte_count)
            self._available_bytes -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._available_bytes += byte_count
                self._condition.notify_all()
