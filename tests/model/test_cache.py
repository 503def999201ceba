import os
from pathlib import Path

import pytest

from model.cache import CHECKSUM_BYTES, DiskCache, get_cache_directory


@pytest.mark.parametrize(
    ("cache_home", "expected"),
    [("/c", "/c/yolod"), ("", "/h/.cache/yolod"), ("relative", "/h/.cache/yolod")],
)
def test_cache_directory_follows_xdg_specification(monkeypatch, cache_home, expected):
    monkeypatch.setenv("HOME", "/h")
    monkeypatch.setenv("XDG_CACHE_HOME", cache_home)
    assert get_cache_directory() == Path(expected)


@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda x: x[:-1], lambda x: x[:-1] + b"!"])
def test_corrupt_entry_is_a_miss_until_rewritten(tmp_path, corrupt):
    cache = DiskCache(tmp_path)
    cache.write_entry("key", b"value")
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.read_entry("key") is None
    cache.write_entry("key", b"value")
    assert cache.read_entry("key") == b"value"


def test_entry_renamed_to_another_key_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.write_entry("a", b"value")
    (tmp_path / "a.entry").rename(tmp_path / "b.entry")
    assert cache.read_entry("b") is None


def test_unwritable_cache_behaves_as_empty(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "key.entry").mkdir()
    for directory in None, tmp_path / "file/yolod", tmp_path:
        cache = DiskCache(directory)
        cache.write_entry("key", b"value")
        assert cache.read_entry("key") is None
    assert {path.name for path in tmp_path.iterdir()} == {"file", "key.entry"}


def test_cache_evicts_least_recently_used_entry(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=2 * (CHECKSUM_BYTES + 10))
    (tmp_path / "unrelated").write_bytes(bytes(1000))
    for timestamp, key in enumerate("ab"):
        cache.write_entry(key, bytes(10))
        os.utime(tmp_path / f"{key}.entry", (timestamp, timestamp))
    cache.read_entry("a")
    cache.write_entry("c", bytes(10))
    cache.write_entry("oversized", bytes(1000))
    assert {path.name for path in tmp_path.iterdir()} == {"a.entry", "c.entry", "unrelated"}
