"""The disk cache of features, proposals and pseudo labels."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import hash_json


class ArrayCache:
    """Stores a dict of arrays under each key, one file per key.

    Keys are content hashes, so a changed image misses. Writes are atomic, so a killed process or
    a concurrent writer cannot corrupt an entry.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.safetensors"

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).exists()

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        """Return the entry, or None if it is missing or truncated."""
        try:
            return load_file(self._get_path(key))
        except (FileNotFoundError, SafetensorError):
            return None

    def put(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        """Write the entry."""
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_atomically(self._get_path(key), save(contiguous))


def get_cache_root() -> Path:
    """Return `WSOD_FSS_CACHE`, or the platform's cache directory."""
    return Path(os.environ.get("WSOD_FSS_CACHE") or user_cache_path("wsod_fss"))


def get_cache_directory(kind: str, settings: Any) -> Path:
    """Return the directory of the entries that the JSON value `settings` produces."""
    return get_cache_root() / kind / hash_json(settings)
