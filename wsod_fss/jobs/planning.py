"""Matching a run's input images against those that the output directory already has results for."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from wsod_fss.errors import InputError
from wsod_fss.exporters.stems import assign_output_stems
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.images.discovery import ImageFile, find_images, resolve_path
from wsod_fss.jobs.output_directory import (
    STATE_DIRECTORY,
    check_output_directory,
    find_output_directories,
)
from wsod_fss.jobs.records import get_record_path, read_record

_INDEX_PATH = f"{STATE_DIRECTORY}/index.json"


@dataclass
class IndexEntry:
    """An image of the output directory. Its name and stem do not change in later runs."""

    name: str
    """The image's `file_name` in the COCO file."""
    stem: str
    """The path of its label files, without their directory and extension."""
    source: str
    """The image file's path, relative to the output directory."""
    source_hash: str
    """The hash of the image file's absolute path, which identifies the image."""


@dataclass
class JobPlan:
    """The images of a run, and the content of the output directory after it."""

    images: list[ImageFile]
    """The input images, under their entries' names."""
    index: dict[str, IndexEntry]
    """The entries of the input images and of the retained images, sorted by name."""
    pruned_names: list[str]
    """The images whose results are to be deleted."""

    def write_index(self, out: Path) -> None:
        """Store `index` in the output directory."""
        write_atomically(out / _INDEX_PATH, json.dumps(list(self.index.values()), default=vars))


def find_job_images(
    inputs: Sequence[str | os.PathLike], out: Path, exclude_patterns: Sequence[str] = ()
) -> list[ImageFile]:
    """Validate `out` and list the input images, omitting every job's output directory."""
    check_output_directory(out)
    for path in inputs:
        if resolve_path(Path(path)).is_relative_to(resolve_path(out)):
            raise InputError(f"{path}: is inside the output directory {out}. Give another --out.")
    return find_images(inputs, [out, *find_output_directories(inputs)], exclude_patterns)


def plan_job(
    inputs: Sequence[str | os.PathLike], images: Sequence[ImageFile], out: Path, prune: bool
) -> JobPlan:
    """Assign each of `images`, found under `inputs`, an index entry. Nothing is written.

    An image continues an entry if it has that entry's absolute path, or its name and content.
    The other entries with results are retained, or with `prune` deleted. Raises `InputError` if
    an image would replace the results of another.
    """
    previous = _read_index(out)
    entries = _match_entries(images, previous, out, prune)
    continued_names = {entry.name for entry in entries if entry.stem}
    others = {
        name: entry
        for name, entry in previous.items()
        if name not in continued_names and get_record_path(out, name).exists()
    }
    if prune and others:
        _check_inputs_available(inputs, images, list(others))
    index = {} if prune else dict(others)
    index |= {entry.name: entry for entry in entries if entry.stem}
    reserved_stems = [entry.stem for entry in index.values()]

    new_entries = []
    for image, entry in zip(images, entries, strict=True):
        if entry.stem:
            continue
        if entry.name in index:
            source = os.path.normpath(resolve_path(out) / index[entry.name].source)
            raise InputError(
                f'{image.path}: {out} has results named "{entry.name}" for another image, '
                f"{source}. Give another --out, or give both input directories in one command. "
                "--prune deletes the results of all images that are not inputs."
            )
        new_entries.append(entry)
    stems = assign_output_stems([entry.name for entry in new_entries], reserved_stems)
    for entry, stem in zip(new_entries, stems, strict=True):
        entry.stem, index[entry.name] = stem, entry
    renamed = [ImageFile(i.path, e.name) for i, e in zip(images, entries, strict=True)]
    renamed.sort(key=lambda image: image.name)
    return JobPlan(renamed, dict(sorted(index.items())), list(others) if prune else [])


def _match_entries(
    images: Sequence[ImageFile], previous: dict[str, IndexEntry], out: Path, prune: bool
) -> list[IndexEntry]:
    """Return an entry per image, with an empty stem unless it continues a previous entry."""
    real_out = resolve_path(out)
    real_parents = {parent: resolve_path(parent) for parent in {i.path.parent for i in images}}
    by_source_hash = {entry.source_hash: entry for entry in previous.values()}
    entries = []
    for image in images:
        path = real_parents[image.path.parent] / image.path.name
        entry = IndexEntry(image.name, "", get_relative_path(path, real_out), hash_json(str(path)))
        match = by_source_hash.get(entry.source_hash)
        # Pruning resets names to those of the inputs, if the image can be labeled again.
        if match and (match.name == image.name or not prune or not os.access(path, os.R_OK)):
            entry.name, entry.stem = match.name, match.stem
        entries.append(entry)

    continued_names = {entry.name for entry in entries if entry.stem}
    for position, (image, entry) in enumerate(zip(images, entries, strict=True)):
        if entry.stem or entry.name in continued_names or entry.name not in previous:
            continue
        match, record = previous[entry.name], read_record(out, entry.name)
        if record and record.read_matching_version(image.path):
            entry.stem = match.stem
            # The original stays the source, so that editing a copy cannot replace its result.
            is_copy = entry.source != match.source and os.path.lexists(real_out / match.source)
            if is_copy and not prune:
                entries[position] = match
    return entries


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to the directory `start`, both absolute, with forward slashes."""
    try:
        return os.path.relpath(path, start).replace(os.sep, "/")
    except ValueError:  # Windows has no relative path to another drive.
        return path.as_posix()


def _check_inputs_available(
    inputs: Sequence[str | os.PathLike], images: Sequence[ImageFile], pruned_names: Sequence[str]
) -> None:
    """Refuse to prune if an input looks unmounted: an empty directory or a dangling symlink."""
    remedy = (
        "so --prune would delete its results. Mount or restore it, or remove it from the inputs."
    )
    image_directories = {resolve_path(parent) for parent in {image.path.parent for image in images}}
    pruned_parents = {parent for name in pruned_names for parent in PurePosixPath(name).parents}
    for root in filter(Path.is_dir, map(Path, inputs)):
        real_root = resolve_path(root)
        if not any(image.path.is_relative_to(root) for image in images) and not any(
            directory.is_relative_to(real_root) for directory in image_directories
        ):
            raise InputError(f"{root}: contains no images, {remedy}")
        for parent in pruned_parents:
            # A name may start with the input's own name, if inputs collided.
            for start in range(len(parent.parts)):
                path = root.joinpath(*parent.parts[start:])
                if os.path.lexists(path) and not os.access(path, os.F_OK):
                    raise InputError(f"{path}: the symlink's target is missing, {remedy}")


def _read_index(out: Path) -> dict[str, IndexEntry]:
    path = out / _INDEX_PATH
    # Records are checked first, as a concurrent rank writes them after the index.
    if not get_record_path(out, "").parent.exists() and not path.exists():
        return {}
    try:
        return {fields["name"]: IndexEntry(**fields) for fields in json.loads(path.read_bytes())}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: missing or damaged. Give a new directory as --out.") from None
