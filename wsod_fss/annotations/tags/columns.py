"""Selecting the tag columns of a table."""

import re
from pathlib import Path

from wsod_fss.annotations.tags.builder import get_tag_key
from wsod_fss.annotations.tags.cells import infer_column_type, parse_flags
from wsod_fss.annotations.tags.layout import Column, get_title_key
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list
from wsod_fss.images.name_index import has_image_suffix

ANNOTATOR_TITLE = re.compile(r"(annotator|rater|reviewer|labell?er)(id|name)?|(worker|user)id")
STATE_TITLE = re.compile(r"(is)?present|presence|confidence")
_TAG_TITLE = re.compile(r"(tag|label|classe?|categor(y|ie)|keyword|object|species)s?(names?|list)?")
_METADATA_TITLE = re.compile(
    r"(photo|image|img|file|row)?(id|index|no|number|name|path|url|width|height|size)|row|total"
    r"|unnamed\d+|notes?|comments?|remarks?|description|split|fold|[xy](min|max|1|2)|leadtime"
    r"|(is)?(reviewed|verified|checked|valid|difficult|truncated|occluded)|iscrowd|(cre|upd)atedat"
)
# These titles are also plausible class names, so they are metadata only if they hold no flags.
_TEXT_METADATA_TITLE = re.compile(r"date|time|datetime|timestamp|site|location|camera|source")


def select_tag_columns(
    path: Path, columns: list[Column], requested: list[str]
) -> tuple[list[Column], list[Column]]:
    """Return the list columns and the flag columns. `requested` holds titles or numbers."""
    types = {column: infer_column_type(column.cells) for column in columns}
    stems = {column: get_title_key(column.title).rstrip("0123456789") for column in columns}
    selected = list({c: None for name in requested for c in _find_columns(path, columns, name)})
    selected = selected or [column for column in columns if not _is_metadata(column, types[column])]
    titled = [column for column in selected if _TAG_TITLE.fullmatch(stems[column])]
    flags = [c for c in selected if c.title and c not in titled and types[c] == "flag"]
    lists = [column for column in selected if column not in flags]
    has_header, problem = any(column.title for column in columns), ""
    if has_header and not requested:
        named = [column for column in lists if column.title]
        lists = titled or [c for c in named if types[c] == "text"] or ([] if flags else named)
        states = [column for column in flags if STATE_TITLE.fullmatch(stems[column])]
        flags = states if any(stems[column] in ("tags", "labels") for column in titled) else flags
        if lists and (flags != states[:1] or len({stems[column] for column in lists}) > 1):
            problem = "several columns could hold the tags"
    elif not requested and any(c.number == 1 or types[c] != "text" for c in lists):
        problem = "the table has no header" if len(lists) > 1 else ""
    owner = None  # An unquoted list overflows into the untitled columns on its right.
    for column in columns if has_header else ():
        owner = column if column.title else owner
        if column not in lists and owner in lists:
            lists.append(column)
        elif not column.title and column in selected and not requested:
            problem = f"column {column} has no title"
    if not (requested or flags) and all(None not in parse_flags(c.cells).values() for c in lists):
        problem = problem or "no column holds class names, or flags under a class name"
    if problem:
        candidates = format_truncated_list(selected or columns, 10) or "none"
        raise InputError(f"{path}: {problem}. Pass --tag-column; the candidates are: {candidates}.")
    return lists, flags


def _find_columns(path: Path, columns: list[Column], name: str) -> list[Column]:
    matches = [column for column in columns if get_tag_key(column.title) == get_tag_key(name)]
    if matches := matches or [column for column in columns if str(column.number) == name]:
        return matches
    raise InputError(f'{path}: no column "{name}" among {format_truncated_list(columns, 20)}.')


def _is_metadata(column: Column, column_type: str) -> bool:
    if not column.title:  # A row index, as pandas writes it.
        return column.number == 1 and all(map(str.isdecimal, column.cells))
    patterns = [_METADATA_TITLE, ANNOTATOR_TITLE] + [_TEXT_METADATA_TITLE] * (column_type != "flag")
    is_id = bool(re.search(r"^#$|[\W_](?i:id)$|[a-z]I[Dd]$", column.title))
    has_known_title = any(pattern.fullmatch(get_title_key(column.title)) for pattern in patterns)
    return is_id or has_known_title or all(map(has_image_suffix, filter(None, column.cells)))
