"""Writing to a directory that the user also edits, without overwriting the user's files."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from threading import Lock

from wsod_fss.fileio.atomic import atomic_path, encode_text
from wsod_fss.fileio.hashing import hash_file, hash_json


class OutputManifest:
    """Replaces or deletes a file only if its content is one that a job wrote at that path.

    Each path and hash is appended to a journal before the file appears, so a killed process cannot
    make a generated file look like the user's. Each process has its own journal. File names are
    POSIX paths relative to `root`.
    """

    def __init__(self, root: Path, journal_path: Path) -> None:
        self.root = root
        self.preserved_files: set[str] = set()
        """Files that were not replaced or deleted, because the user edited or added them."""
        self._journal_path = journal_path
        self._lock = Lock()
        self._written_hashes: dict[str, list[str]] = defaultdict(list)

    def read_journals(self) -> None:
        """Load the entries of all processes."""
        for path in self._journal_path.parent.glob(f"*{self._journal_path.suffix}"):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, TypeError):  # A killed process may truncate a line.
                        name, content_hash = json.loads(line)
                        is_inside_root = not Path(name).anchor and ".." not in Path(name).parts
                        if is_inside_root and content_hash not in self._written_hashes[name]:
                            self._written_hashes[name].append(content_hash)

    def compute_hash(self, name: str) -> str | None:
        """Hash a file's content or a symlink's target. Returns None for anything else."""
        return _hash_path(self.root / name)

    def write_file(self, name: str, content: bytes | str | Iterable[str]) -> str:
        """Write `content`, unless the user's file is at `name`. Returns the hash of `content`."""

        def write_chunks(path: Path) -> None:
            with path.open("wb") as file:
                for chunk in [content] if isinstance(content, bytes | str) else content:
                    file.write(chunk if isinstance(chunk, bytes) else encode_text(chunk))

        return self._create_file(name, write_chunks)

    def link_file(self, name: str, target: str) -> str:
        """Like `write_file`, for a symlink. Where symlinks are unsupported, `target` is copied."""

        def link_or_copy(path: Path) -> None:
            try:
                path.symlink_to(target)
            except OSError:
                path.write_bytes((path.parent / target).read_bytes())

        return self._create_file(name, link_or_copy)

    def remove_file(self, name: str) -> None:
        """Delete a generated file, unless the user edited it."""
        if name in self._written_hashes and self._check_replaceable(name):
            with suppress(FileNotFoundError, NotADirectoryError):
                (self.root / name).unlink()

    def remove_files_except(self, retained_names: Collection[str]) -> None:
        """Delete other generated files and emptied directories. No other process may be writing."""
        for name in [name for name in self._written_hashes if name not in retained_names]:
            if os.path.lexists(self.root / name):
                self.remove_file(name)
            # A top-level directory stays: its existence keeps its format enabled.
            for directory in Path(name).parents[:-2]:
                with suppress(OSError):
                    (self.root / directory).rmdir()

    def _create_file(self, name: str, create: Callable[[Path], None]) -> str:
        with suppress(_UserFileError), atomic_path(self.root / name) as temporary_path:
            create(temporary_path)
            content_hash = _hash_path(temporary_path) or ""
            self._append_to_journal(name, content_hash)
            if not self._check_replaceable(name):
                raise _UserFileError
        return content_hash

    def _check_replaceable(self, name: str) -> bool:
        exists = os.path.lexists(self.root / name)
        if exists and self.compute_hash(name) not in self._written_hashes[name]:
            self.preserved_files.add(name)
            return False
        return True

    def _append_to_journal(self, name: str, content_hash: str) -> None:
        with self._lock:
            if content_hash not in self._written_hashes[name]:
                with self._journal_path.open("a") as journal:
                    journal.write("\n" + json.dumps([name, content_hash]))
                self._written_hashes[name].append(content_hash)


def _hash_path(path: Path) -> str | None:
    if not os.path.lexists(path):  # Unlike Path.exists, this accepts a name that is too long.
        return None
    if path.is_symlink():
        return hash_json(["symlink", str(path.readlink())])
    return hash_file(path) if path.is_file() else None


class _UserFileError(Exception):
    """Exits `atomic_path` without replacing the file."""
