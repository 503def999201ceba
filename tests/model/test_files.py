import os

import pytest

from model.files import write_atomically


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def test_write_atomically_keeps_existing_file_after_interrupt(tmp_path):
    path = tmp_path / ("a" * 255)
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_atomically_keeps_symlink_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_write_atomically_writes_into_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_text(tmp_path / "pipe", "text")
        assert pipe.read() == "text"
