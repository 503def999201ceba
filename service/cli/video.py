"""The interface of frame sources, and the camera source. Neither needs PyAV."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from model.errors import YolodError
from model.types import ImageArray

DEFAULT_FPS = 25  # for a source that reports no frame rate


@dataclass(frozen=True)
class Frame:
    """One frame, in display orientation."""

    pixels: ImageArray  # RGB (height, width, 3); the size can change between frames
    index: int  # in the source, so the index of a corrupt frame is skipped
    timestamp: float  # seconds since the first frame; strictly increasing
    duration: float  # seconds; nominal, and including the frames that a stride skips


class FrameReader(Protocol):
    """A source of frames. Opening one raises YolodError if it is unreadable."""

    is_live: bool  # frames arrive in real time
    frame_count: int | None  # as the source declares it

    def __iter__(self) -> Iterator[Frame | None]:
        """Yield the readable frames in order. Read errors are deferred to `raise_for_errors`.

        A source that is waiting yields None regularly, so that the caller can handle signals.
        """

    def raise_for_errors(self) -> None:
        """After the iteration has ended, raise YolodError if any part of the source was lost."""

    def close(self) -> None:
        """Release the source."""


class CameraReader:
    """A `FrameReader` for every `stride`th frame of the camera with OpenCV's `device_index`."""

    is_live = True
    frame_count: int | None = None

    def __init__(self, device_index: int, stride: int = 1) -> None:
        self._stride = stride
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # errors are raised
        self._capture = cv2.VideoCapture(device_index)
        if not self._capture.isOpened():
            raise YolodError("no frame can be read from it")
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # the camera then drops stale frames

    def __iter__(self) -> Iterator[Frame]:
        duration = self._stride / (max(0, self._capture.get(cv2.CAP_PROP_FPS)) or DEFAULT_FPS)
        for index in itertools.count(0, self._stride):
            if index and not all(self._capture.grab() for _ in range(self._stride - 1)):
                return
            has_frame, bgr_pixels = self._capture.read()
            if not has_frame:
                return
            capture_time = time.monotonic()
            if index == 0:
                start_time = capture_time
            pixels = np.asarray(cv2.cvtColor(bgr_pixels, cv2.COLOR_BGR2RGB), np.uint8)
            yield Frame(pixels, index, capture_time - start_time, duration)

    def raise_for_errors(self) -> None:
        raise YolodError("the camera stopped sending frames")  # a camera has no normal end

    def close(self) -> None:
        self._capture.release()
