"""The checksum by which an exported annotation is recognized until someone edits it."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wsod_fss.fileio.hashing import hash_json
from wsod_fss.fileio.text import read_text

CHECKSUM_KEY = "wsod_fss_checksum"
"""A field of a COCO `images` entry or of a LabelMe file, or a child of VOC's root element."""
YOLO_CHECKSUM_FILENAME = ".wsod_fss_checksums"
"""In a YOLO `labels` directory: one `compute_yolo_checksum` on each line."""


def compute_checksum(objects: Iterable[tuple[str, ArrayLike]]) -> str:
    """Hash one image's (class name, coordinates as written) pairs, in any order."""
    rows = []
    for name, coordinates in objects:
        # Writers and readers normalize whitespace and control characters.
        key = "".join(filter(str.isalnum, unicodedata.normalize("NFC", name)))
        rows.append((key, np.ravel(coordinates).astype(float).round(2).tolist()))
    return hash_json(sorted(rows))


def matches_checksum(checksum: object, objects: Iterable[tuple[str, Any]]) -> bool:
    """Return whether `checksum` is set and equals that of `objects`, which may be malformed."""
    try:
        return bool(checksum) and checksum == compute_checksum(objects)
    except (TypeError, ValueError):
        return False


def compute_yolo_checksum(path: str | Path, text: str) -> str:
    """Hash a label file's stem and rows, whatever their order and whitespace."""
    rows = sorted(filter(None, map(str.split, text.splitlines())))
    return hash_json([Path(path).stem, rows])


def read_yolo_checksums(directory: Path) -> set[str]:
    """Return the checksums that are stored in `directory` or in its ancestors."""
    directory = directory.absolute()
    paths = [parent / YOLO_CHECKSUM_FILENAME for parent in (directory, *directory.parents)]
    return {line for path in filter(os.path.isfile, paths) for line in read_text(path).split()}
