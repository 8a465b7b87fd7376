"""`cache`: showing and clearing the disk caches."""

import shutil
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from wsod_fss.fileio.cache import get_cache_root

CACHE_NAMES = ("features", "proposals", "pseudo_labels", "fits", "reviews")
"""Only these subdirectories are deleted: the root may also contain the user's files."""


def _compute_size_bytes(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # A running job may rename it.
            total += 0 if path.is_dir() else path.lstat().st_size
    return total


def run_cache(args: Namespace) -> None:
    """Print the size of each cache, and delete them all if `args.clear` is set."""
    root = get_cache_root()
    sizes = {name: _compute_size_bytes(root / name) for name in CACHE_NAMES}
    print(f"{root} (set WSOD_FSS_CACHE to move it)")
    for name, size in [*sizes.items(), ("total", sum(sizes.values()))]:
        print(f"  {name:<14}{size / 1e6:>10,.1f} MB")
    if args.clear:
        for directory in (root / name for name in CACHE_NAMES):
            if directory.is_symlink():
                print(f"Skipped {directory}: it is a symlink.")
            elif directory.is_dir():
                shutil.rmtree(directory)
        print("Cleared.")
