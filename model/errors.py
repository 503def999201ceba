"""Exceptions whose messages name the cause and can be shown to users unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class YolodError(Exception):
    """An invalid model file, dataset, device or option."""


class ImageError(YolodError):
    """An image that is corrupt or truncated."""


class UnsupportedImageError(ImageError):
    """Data in none of the supported image formats."""


class ImageTooLargeError(ImageError):
    """An image whose decoding would exceed the memory budget."""


class RegionError(ImageError):
    """An image that the requested region of interest does not intersect."""


class InferenceError(YolodError):
    """The engine returned no valid result for an image."""


class GpuDecodeError(YolodError):
    """The GPU could not decode an `EncodedJpeg`. The caller decodes it on the CPU instead."""


class OptionError(YolodError):
    """An option that this model or route does not accept."""


class LayerError(YolodError):
    """The layer at `index` is incompatible with its inputs."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError, ImageError or ValueError as a YolodError prefixed with `path`."""
    try:
        yield
    except (OSError, ImageError, ValueError) as error:
        raise YolodError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
