"""Content hashes: the first 24 hexadecimal digits of SHA-256."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any


def hash_json(value: Any) -> str:
    """Hash a JSON-serializable value, independently of its key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def hash_file(path: Path) -> str:
    """Hash a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def hash_file_cached(path: Path) -> str:
    """Hash a file's content, reading it again only if its stat signature changed."""
    return _hash_file_version(path, *read_stat_signature(path))


def read_stat_signature(path: Path) -> list[int]:
    """Return the size, modification time, change time and inode of a file."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


@lru_cache(maxsize=1 << 18)
def _hash_file_version(path: Path, *stat_signature: int) -> str:
    return hash_file(path)
