"""Searching directories for files, and writing output files safely."""

import ctypes
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from model.errors import YolodError

# Eileen Collins, by NASA; public domain.
SAMPLE_IMAGE_PATH = Path(__file__).with_name("sample.jpg")
MFD_CLOEXEC = 1
IMAGE_SUFFIX_PATTERN = r"jpe?g|jfif|mpo|png|webp|avif|hei[cf]|gif|bmp|tiff?"


class OutputError(YolodError):
    """An output cannot be written, for example because the disk is full."""


def has_suffix(path: Path, pattern: str) -> bool:
    """Return whether the regex `pattern` matches `path`'s suffix, ignoring the dot and case."""
    return bool(re.fullmatch(pattern, path.suffix[1:], re.IGNORECASE))


def find_files(root: Path, suffix_pattern: str) -> list[Path]:
    """Return the sorted paths under `root` whose suffix matches the regex `suffix_pattern`.

    Symlinks are followed. Hidden files and directories, such as macOS's ._a.jpg, are skipped.
    """
    paths, visited = [], set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        visited.add(Path(directory).resolve())  # symlinks can form a cycle
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and Path(directory, name).resolve() not in visited
        ]
        paths += [Path(directory, name) for name in filenames if not name.startswith(".")]
    return sorted(path for path in paths if has_suffix(path, suffix_pattern))


def prepare_output_paths(*paths: Path | None, overwrite: bool) -> None:
    """Validate the output `paths`, ignoring None, and create their parent directories.

    Raises:
        YolodError: A path is a directory, or it exists and `overwrite` is false.
    """
    for path in filter(None, paths):
        if path.is_dir():
            raise YolodError(f"{path} is a directory; specify a file path")
        if path.exists() and not overwrite:
            raise YolodError(f"{path} exists; choose another path, or pass --overwrite")
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def convert_write_errors(output_name: Path | str) -> Iterator[None]:
    """Re-raise an OSError, except BrokenPipeError, as an OutputError that names `output_name`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {output_name}: {error.strerror or error}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds and is deleted otherwise.

    A symlink's target is replaced, and keeps its permissions. A device or pipe is written directly.

    Raises:
        OutputError: The block or the replacement raised an OSError.
    """
    with convert_write_errors(path):
        if path.exists() and not path.is_file():
            yield path
            return
        target_path = path.resolve()
        temporary_path = target_path.with_name(f".yolod-{secrets.token_hex(8)}.partial")
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def reserve_unused_path(path: Path) -> Iterator[Path]:
    """Create and yield an empty file at `path`, or at its first unused numbered name.

    The file is deleted if the block raises. Raises OutputError if it cannot be created.
    """
    candidate = path
    with convert_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(2):
            try:
                candidate.touch(exist_ok=False)
                break
            except FileExistsError:
                candidate = path.with_stem(f"{path.stem}-{number}")
    try:
        yield candidate
    except BaseException:
        candidate.unlink()
        raise


def create_memory_file(name: str) -> int:
    """Return the descriptor of a new anonymous file in memory, which needs no /dev/shm."""
    # Some Python builds lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
