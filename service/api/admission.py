"""Admission control: bounds on the images and the body bytes that one HTTP worker holds."""

from starlette.exceptions import HTTPException

from service import metrics

UPLOAD_MEMORY_BYTES = 1 << 30  # enough for a full queue of 12-megapixel JPEGs
MAX_TILED_IMAGES = 2  # of one batch request at once: one is decoded while the other runs


def record_drop(reason: str, status: int, detail: str) -> HTTPException:
    """Count a dropped request under `reason`, and return the exception for its response."""
    metrics.dropped.labels(reason).inc()
    return HTTPException(status, detail)


class AdmissionController:
    """Counts free permits, one for each image, and free body bytes. Use it from the event loop."""

    def __init__(self, max_queue: int, max_upload: int) -> None:
        self.max_queue = self.available_permits = max_queue
        self.max_bytes = self.available_bytes = max(UPLOAD_MEMORY_BYTES, 2 * max_upload)

    def check_capacity(self, permit_count: int, byte_count: int) -> None:
        """Raise a 503 `HTTPException` unless both amounts are available."""
        if permit_count > self.available_permits:
            raise record_drop("queue_full", 503, f"the queue of {self.max_queue} images is full")
        if byte_count > self.available_bytes:
            raise record_drop("upload_memory", 503, "too many large uploads are in progress")


class Reservation:
    """The permits and bytes that one request holds of `controller`, until `release`."""

    def __init__(self, controller: AdmissionController) -> None:
        self._controller = controller
        self._permit_count = self._byte_count = 0

    def acquire_permits(self, count: int) -> None:
        """Take `count` more permits. Raises a 503 `HTTPException`, or 413 if they can never fit."""
        limit = self._controller.max_queue
        if self._permit_count + count > limit:
            raise HTTPException(413, f"a request may hold at most {limit} files on this server")
        self._controller.check_capacity(count, 0)
        self._controller.available_permits -= count
        self._permit_count += count
        metrics.queue_depth.inc(count)

    def acquire_tiles(self, image_count: int, tile_count: int, tile_bytes: int) -> int:
        """Take the permits and memory for the tiles of as many images as may be tiled at once.

        Args:
            image_count: The images of the request, whose permits it already holds.
            tile_count: The tiles of each image. Each takes a permit.
            tile_bytes: The memory of one tile.

        Returns:
            The number of images whose tiles are covered, from 1 to `MAX_TILED_IMAGES`.

        Raises:
            HTTPException: 503, or 422 if the tiles of one image can never fit.
        """
        controller = self._controller
        max_tile_count = min(
            controller.max_queue, (controller.max_bytes - self._byte_count) // tile_bytes
        )
        if tile_count > max_tile_count:
            raise HTTPException(
                422,
                f"tiles: this value needs {tile_count} network inputs for each image, and this "
                f"server holds at most {max_tile_count}; use a lower value",
            )
        concurrency = min(image_count, MAX_TILED_IMAGES, max_tile_count // tile_count)
        self.acquire_permits(max(0, concurrency * tile_count - self._permit_count))
        self.reserve_bytes(concurrency * tile_count * tile_bytes)
        return concurrency

    def reserve_bytes(self, count: int) -> None:
        """Take `count` more bytes of upload memory. Raises a 503 `HTTPException`."""
        self._controller.check_capacity(0, count)
        self._controller.available_bytes -= count
        self._byte_count += count

    def release(self) -> None:
        """Return everything to the controller."""
        self._controller.available_permits += self._permit_count
        self._controller.available_bytes += self._byte_count
        metrics.queue_depth.dec(self._permit_count)
