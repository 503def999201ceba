"""A size-bounded disk cache. An unreadable, unwritable or corrupt cache behaves as an empty one."""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MAX_CACHE_BYTES = 2 << 30
ENTRY_SUFFIX = ".entry"
CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path | None:
    """Return $XDG_CACHE_HOME/yolod or ~/.cache/yolod, or None if the user has no home directory."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if cache_home.is_absolute():  # the XDG specification declares relative paths invalid
        return cache_home / "yolod"
    try:
        return Path.home() / ".cache" / "yolod"
    except RuntimeError:
        return None


@dataclass(frozen=True)
class DiskCache:
    """One file per key in `directory`, with LRU eviction above `max_bytes`.

    Keys must be valid file names. Processes may share a directory. With None, nothing is stored.
    """

    directory: Path | None
    max_bytes: int = MAX_CACHE_BYTES

    def read_entry(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is missing, unreadable or corrupt."""
        if self.directory is None:
            return None
        path = self.directory / (key + ENTRY_SUFFIX)
        try:
            with path.open("rb") as file:
                checksum, value = file.read(CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _compute_checksum(key, value):
            return None
        with suppress(OSError):  # a read-only cache is still usable
            os.utime(path)
        return value

    def write_entry(self, key: str, value: bytes) -> None:
        """Store `value` under `key` atomically, unless it is too large or the write fails."""
        entry_bytes = CHECKSUM_BYTES + len(value)
        if self.directory is None or entry_bytes > self.max_bytes:
            return
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            _evict_entries(self.directory, self.max_bytes - entry_bytes)
            # With this suffix, the temporary file of a killed process is eventually evicted too.
            descriptor, name = tempfile.mkstemp(ENTRY_SUFFIX, dir=self.directory)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines([_compute_checksum(key, value), value])
                Path(name).replace(self.directory / (key + ENTRY_SUFFIX))
            finally:
                Path(name).unlink(missing_ok=True)


def _compute_checksum(key: str, value: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(value)
    return digest.digest()


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used entries until the rest total at most `max_bytes`."""
    entries = []
    for path in directory.glob("*" + ENTRY_SUFFIX):
        with suppress(FileNotFoundError):  # another process renamed or evicted it
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)
