"""Output file stems that are unique and valid on every common file system."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from wsod_fss.fileio.hashing import hash_json

LABEL_SUFFIXES = (".png", ".txt", ".xml", ".json")
MAX_STEM_BYTES = 250
"""File systems allow 255 bytes per name, and the longest output extension has 5."""
_TRUNCATED_STEM_BYTES = 200


def assign_output_stems(names: Sequence[str], reserved_stems: Collection[str] = ()) -> list[str]:
    """Return each relative image path without its extension, or with it to avoid a collision.

    `reserved_stems` belong to other images, and are not assigned again.
    """
    directories = {
        _fold_name(str(directory))
        for name in (*names, *reserved_stems)
        for directory in PurePosixPath(name).parents
    }
    unavailable = {
        stem for stem, suffix in map(posixpath.splitext, directories) if suffix in LABEL_SUFFIXES
    } | set(map(_fold_name, reserved_stems))
    stems = [truncate_stem(posixpath.splitext(name)[0]) for name in names]
    while True:  # A kept extension can collide in turn: a.jpg with the stem of a.jpg.png.
        use_counts = Counter([*map(_fold_name, stems), *unavailable])
        extended_stems = [
            truncate_stem(name) if use_counts[_fold_name(stem)] > 1 else stem
            for name, stem in zip(names, stems, strict=True)
        ]
        if extended_stems == stems:
            break
        stems = extended_stems

    # The remaining collisions are with reserved stems, or differ only in letter case.
    for index in sorted(range(len(names)), key=names.__getitem__):
        stem = stems[index]
        if _fold_name(stem) in unavailable:
            number = 2
            while use_counts[_fold_name(truncate_stem(f"{stem}~{number}"))]:
                number += 1
            stems[index] = truncate_stem(f"{stem}~{number}")
            use_counts[_fold_name(stems[index])] += 1
        unavailable.add(_fold_name(stems[index]))
    return stems


def truncate_stem(stem: str) -> str:
    """Shorten a last path component longer than `MAX_STEM_BYTES`, and append its hash."""
    directory, base_name = posixpath.split(stem)
    encoded = os.fsencode(base_name)
    if len(encoded) <= MAX_STEM_BYTES:
        return stem
    prefix = encoded[:_TRUNCATED_STEM_BYTES].decode(errors="ignore")
    return posixpath.join(directory, f"{prefix}~{hash_json(base_name)[:12]}")


def _fold_name(name: str) -> str:
    """macOS and Windows ignore letter case, and macOS also Unicode normalization."""
    return unicodedata.normalize("NFD", name).casefold()
