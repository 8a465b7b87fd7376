"""Atomic writes: a killed process or a full disk never leaves a truncated file."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wsod_fss.errors import InputError

_TEMPORARY_PREFIX = ".partial-"
TEMPORARY_PATTERN = _TEMPORARY_PREFIX + "[0-9a-f]" * 32 + "*"
"""A glob that matches the name of every temporary file and directory created here."""

_REMEDIES = {
    errno.ENOSPC: "Free disk space, then run again.",
    errno.EDQUOT: "Free space within the disk quota, then run again.",
    errno.EACCES: "Check the directory's permissions, or use another directory.",
    errno.EPERM: "Check the directory's permissions, or use another directory.",
}
_PATH_REMEDIES = {
    errno.ENAMETOOLONG: "Use a shorter name or path.",
    errno.EILSEQ: "Use a name that this file system accepts.",
    errno.EINVAL: "Use a name that this file system accepts.",
    errno.EISDIR: "Move the directory of that name.",
    errno.ENOTDIR: "A parent of that path is a file; move it.",
    errno.EEXIST: "A parent of that path is not a directory; move it.",
}


class OutputPathError(InputError):
    """A write failed because of its own path; other paths in the directory may be writable."""


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, which replaces `path` on success."""
    temporary_path = path.with_name(_create_temporary_name() + path.suffix)
    with _translate_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            temporary_path.replace(path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose content becomes that of `directory` on success.

    An existing `directory` is kept and its parent is not written to: it may be a mount point, a
    working directory, or inside a read-only directory. No existing file is replaced.
    """
    directory = Path(os.path.realpath(directory))
    with _translate_write_errors(directory):
        staging = (directory if directory.is_dir() else directory.parent) / _create_temporary_name()
        try:
            staging.mkdir(parents=True)
            yield staging
            if not directory.exists():
                staging.rename(directory)
                return
            targets = {path: directory / path.name for path in staging.iterdir()}
            for target in filter(os.path.lexists, targets.values()):
                raise InputError(f"{target}: already exists. Use another output directory.")
            for path, target in targets.items():
                shutil.move(path, target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content`, as UTF-8 if it is text, creating the parent directories of `path`."""
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(encode_text(content) if isinstance(content, str) else content)


def encode_text(text: str) -> bytes:
    """Encode as UTF-8, escaping the surrogates with which Python decodes a non-UTF-8 file name."""
    return text.encode(errors="backslashreplace")


def _create_temporary_name() -> str:
    return _TEMPORARY_PREFIX + uuid.uuid4().hex


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code, message = error.errno or 0, f"{path}: cannot write ({error.strerror or error})."
        if code in _PATH_REMEDIES:
            raise OutputPathError(f"{message} {_PATH_REMEDIES[code]}") from error
        raise InputError(f"{message} {_REMEDIES.get(code, 'Use another directory.')}") from error
