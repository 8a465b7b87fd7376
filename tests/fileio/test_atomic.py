import errno
import os
from pathlib import Path

import pytest

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import atomic_directory, atomic_path, write_atomically


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        (errno.ENOSPC, "Free disk space"),
        (errno.EACCES, "Check the directory's permissions"),
        (errno.EROFS, "Use another directory"),
        (errno.ENAMETOOLONG, "Use a shorter name"),
    ],
)
def test_failed_write_names_its_cause_and_keeps_the_previous_file(tmp_path, code, remedy):
    path = tmp_path / "a.txt"
    path.write_text("previous")
    with pytest.raises(InputError) as error, atomic_path(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise OSError(code, os.strerror(code))
    assert f"a.txt: cannot write ({os.strerror(code)}). {remedy}" in str(error.value)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"


def test_non_utf8_file_name_in_text_is_escaped(tmp_path):
    write_atomically(tmp_path / "new/a.txt", "é " + os.fsdecode(b"caf\xe9"))
    assert (tmp_path / "new/a.txt").read_text("utf-8") == "é caf\\udce9"


def test_existing_directory_is_filled_without_writing_to_its_parent(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    os.utime(tmp_path, (0, 0))  # Permissions do not restrict root, but any write updates this.
    with atomic_directory(out) as staging:
        (staging / "a.txt").write_text("a")
    assert list(out.iterdir()) == [out / "a.txt"] and tmp_path.stat().st_mtime == 0


def test_new_directory_appears_only_on_success(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_directory(tmp_path / "out") as staging:
        (staging / "a.txt").write_text("a")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
    with atomic_directory(tmp_path / "out") as staging:
        (staging / "a.txt").write_text("a")
    assert (tmp_path / "out/a.txt").read_text() == "a"


def test_existing_file_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="already exists"), atomic_directory(tmp_path) as staging:
        for name in ("a.txt", "b.txt"):
            (staging / name).write_text("new")
        (tmp_path / "b.txt").write_text("previous")
    assert list(map(Path.read_text, tmp_path.iterdir())) == ["previous"]
