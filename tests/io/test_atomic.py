import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write, clear_partial_files, lock_file, write_text


def make_failing_function(error_number):
    def raise_error(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


def test_atomic_write_keeps_old_file_on_full_disk(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    with pytest.raises(InputError, match="No space left"):
        write_text(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_clear_partial_files_deletes_only_abandoned_files(tmp_path):
    (tmp_path / ".0123456789abcdef.partial").write_text("abandoned")
    (tmp_path / ".mine.partial").write_text("the user's")
    with atomic_write(tmp_path / "file") as file:
        clear_partial_files(tmp_path)
        file.write(b"in progress")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "file"]


@pytest.mark.parametrize("error_number", [None, errno.ENOLCK, errno.ENOTSUP])
def test_lock_file_serializes_writers_with_or_without_flock(tmp_path, monkeypatch, error_number):
    def increment_counter(_):
        with lock_file(path):
            count = int(path.read_text())
            time.sleep(0.01)
            write_text(path, str(count + 1))

    path = tmp_path / "counter"
    path.write_text("0")
    if error_number:
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", make_failing_function(error_number))
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(increment_counter, range(3)))
    assert path.read_text() == "3"
