"""A job's output directory: its validation, its settings, and its process locks."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import TEMPORARY_PATTERN, write_atomically
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.images.discovery import is_hidden

STATE_DIRECTORY = ".wsod-fss"
FORMAT_VERSION = 2
IGNORED_FILENAMES = (".DS_Store", ".gitkeep", "lost+found", TEMPORARY_PATTERN)
"""Globs of the entries that an empty directory may contain."""
_JOB_FILENAME = "job.json"


def find_output_directories(inputs: Sequence[str | os.PathLike]) -> list[Path]:
    """Find earlier jobs' output directories, whose masks and thumbnails are not input images."""
    output_directories = []
    for input_path in inputs:
        for directory, subdirectories, _ in os.walk(Path(input_path)):
            if STATE_DIRECTORY in subdirectories:
                output_directories.append(Path(directory))
            subdirectories[:] = [name for name in subdirectories if not is_hidden(name)]
    return output_directories


def check_directory_empty(out: Path) -> None:
    """Raise `InputError` unless `out` is an empty, writable directory or can be created."""
    nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: is not a directory. Give a new or empty directory as --out.")
    if nearest == out and any(not any(map(p.match, IGNORED_FILENAMES)) for p in out.iterdir()):
        raise InputError(f"{out}: contains other files. Give a new or empty directory as --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest}: is not writable. Give another directory as --out.")


def check_output_directory(out: Path) -> None:
    """Raise `InputError` unless `out` is new, empty, or a job's directory of `FORMAT_VERSION`."""
    try:
        check_directory_empty(out)
    except InputError:
        # Checked last: another rank may be filling the directory, and creates this first.
        if not (out / STATE_DIRECTORY).is_dir():
            raise
        _read_job_file(out)


def get_rank_and_world_size() -> tuple[int, int]:
    """Read torchrun's environment variables; (0, 1) for a single process."""
    rank, world_size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if world_size == "1":
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise InputError(
            f"RANK={rank} and WORLD_SIZE={world_size} must be integers with RANK < WORLD_SIZE. "
            "Unset them, or start the job with torchrun."
        )
    return int(rank), int(world_size)


class OutputDirectory:
    """One process's access to an output directory.

    A running process holds its rank's lock, which the operating system releases if it is killed.
    Rank locks and shared files change only while `directory_lock` is held.
    """

    def __init__(self, root: Path, rank: int) -> None:
        self.root = root
        self._state_directory = root / STATE_DIRECTORY
        self._state_directory.mkdir(parents=True, exist_ok=True)
        self.directory_lock = FileLock(self._state_directory / "directory.lock")
        self.journal_path = self._state_directory / f"rank-{rank}.journal"
        self._rank_lock = FileLock(self._state_directory / f"rank-{rank}.lock")

    def acquire(self, settings: dict[str, Any], formats: Sequence[str], plan: Any) -> list[str]:
        """Take this rank's lock. All running ranks must have the same JSON `plan`.

        Returns `formats` and the formats of earlier runs, which would otherwise become stale.
        """
        # Only hashes are stored: settings may contain private paths.
        settings_hashes = {key: hash_json(value) for key, value in settings.items()}
        previous_job = _read_job_file(self.root)
        previous_hashes = previous_job.get("settings_hashes", settings_hashes)
        if changed := sorted({key for key, _ in previous_hashes.items() ^ settings_hashes.items()}):
            raise InputError(
                f"{self.root}: contains results of another model, support or setting "
                f"(changed: {', '.join(changed)}). Give a new directory as --out."
            )
        previous_formats = [f for f in previous_job.get("formats", ()) if (self.root / f).is_dir()]
        all_formats = sorted({*formats, *previous_formats})
        job = {
            "format_version": FORMAT_VERSION,
            "settings_hashes": settings_hashes,
            "formats": all_formats,
            "plan": hash_json(plan),
        }
        if _is_locked(self._rank_lock.lock_file) or (
            job != previous_job and self.has_other_ranks()
        ):
            raise InputError(
                f"{self.root}: another job is writing here. Wait for it, or give another --out."
            )
        self._rank_lock.acquire()
        write_atomically(self._state_directory / _JOB_FILENAME, json.dumps(job))
        return all_formats

    def release(self) -> None:
        """Release this rank's lock, if it is held."""
        self._rank_lock.release()

    def has_other_ranks(self) -> bool:
        """Whether another process holds a rank lock."""
        own_name = Path(self._rank_lock.lock_file).name
        lock_paths = self._state_directory.glob("rank-*.lock")
        return any(_is_locked(path) for path in lock_paths if path.name != own_name)

    def remove_temporary_files(self) -> None:
        """Delete the incomplete files of a killed process."""
        for path in self.root.rglob(TEMPORARY_PATTERN):
            if not path.is_dir():
                path.unlink()


def _read_job_file(out: Path) -> dict[str, Any]:
    """Return the previous job's description, or an empty dict if none has started."""
    path = out / STATE_DIRECTORY / _JOB_FILENAME
    # Journals are checked first, as a concurrent rank writes them after the job file.
    if not any(path.parent.glob("*.journal")) and not path.exists():
        return {}
    try:
        job = json.loads(path.read_bytes())
        format_version = job["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: missing or damaged. Give a new directory as --out.") from None
    if format_version != FORMAT_VERSION:
        raise InputError(
            f"{out}: contains results of another version of wsod-fss, which were left unchanged. "
            "Give a new directory as --out."
        )
    return job


def _is_locked(lock_path: str | Path) -> bool:
    try:
        with FileLock(lock_path, timeout=0):
            return False
    except Timeout:
        return True
