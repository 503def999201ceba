"""The inference engines and their common interface."""

from collections.abc import Sequence
from typing import Protocol

from model.types import Candidates, ImageArray


class Engine(Protocol):
    """Runs a network on batches of preprocessed images."""

    name: str
    device: str
    precision: str
    slot_count: int  # the maximum number of concurrent calls to `run`
    max_batch: int

    def run(self, images: Sequence[ImageArray], *, low_latency: bool = False) -> Candidates:
        """Run one batch.

        Args:
            images: At most `max_batch` uint8 arrays (height, width, 3), all of the same input
                shape of the model.
            low_latency: No other batch is queued, so this one may use the whole device.

        Returns:
            (len(images), candidate_count, 4 + class_count): x1, y1, x2, y2 in input pixels, then
            the class scores.
        """
