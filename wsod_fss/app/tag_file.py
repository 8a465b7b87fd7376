"""The project's tag table: a row for each present or unknown class of an image.

This layout, unlike a column per class, is read correctly by `fit` whatever the class names are.
"""

import csv
import io
import json
import re
from pathlib import Path

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.annotations.tags.cells import parse_flags, split_tags
from wsod_fss.annotations.tags.spreadsheets import read_rows
from wsod_fss.errors import InputError

ImageTags = dict[str, int]
"""`PRESENT` or `UNKNOWN` by class name. Every other class is absent."""

NEGATIVE_TAG, TAG_SEPARATOR = "none", ";"
_HEADER = ["image", "tag", "present"]


def format_tag_file(tags: dict[str, ImageTags]) -> str:
    """Return the CSV text of `tags`, which is keyed by image name. No cell starts a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADER)
    for image_name, states in sorted(tags.items()):
        image_cell = image_name if re.match(r"\w", image_name) else f"./{image_name}"
        for name, state in sorted(states.items()) or [(NEGATIVE_TAG, PRESENT)]:
            is_plain = re.fullmatch(r"\w[\w-]*", name)
            tag_cell = name if is_plain else json.dumps([name], ensure_ascii=False)
            writer.writerow([image_cell, tag_cell, 1 if state == PRESENT else ""])
    return text.getvalue()


def read_tag_file(path: Path) -> dict[str, ImageTags]:
    """Read the layout of `format_tag_file`, including the rows of images that no longer exist."""
    remedy = "Correct it, or move it out of the project directory and load it in the app."
    rows = read_rows(path, len)
    if not rows or ",".join(rows[0][1]).lower().rstrip(",") != ",".join(_HEADER):
        raise InputError(f'{path}: the header is not "{",".join(_HEADER)}". {remedy}')
    flags = parse_flags(["", *(cell for _, cells in rows[1:] for cell in cells[2:])])
    tags: dict[str, ImageTags] = {}
    for number, cells in rows[1:]:
        image_name, tag_cell, flag, *extra_cells = cells + [""] * (len(_HEADER) - len(cells))
        names, state = split_tags(tag_cell, TAG_SEPARATOR), flags[flag]
        if names is None or state is None or any(extra_cells):
            raise InputError(f"{path}, row {number}: not an image, a tag and 1, 0 or ''. {remedy}")
        states = tags.setdefault(image_name.removeprefix("./"), {})
        states |= {name: state for name in names if name != NEGATIVE_TAG and state != ABSENT}
    return tags


def convert_tag_table(table: TagTable) -> dict[str, ImageTags]:
    """Return the tags of each image of `table`, keyed by image name."""
    return {
        image.name: {
            name: state
            for name, state in zip(table.classes, states, strict=True)
            if state in (PRESENT, UNKNOWN)
        }
        for image, states in zip(table.images, table.tags.tolist(), strict=True)
    }
