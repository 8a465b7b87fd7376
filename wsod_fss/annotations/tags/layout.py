"""Locating the image column, the header and the data rows of a tag table."""

import re
from dataclasses import dataclass
from itertools import zip_longest

from wsod_fss.annotations.tags.builder import TagTableBuilder, get_tag_key
from wsod_fss.annotations.tags.spreadsheets import SAMPLE_ROW_COUNT, Row, read_rows
from wsod_fss.errors import InputError
from wsod_fss.images.name_index import ImageNameIndex, has_image_suffix

_IMAGE_TITLE = re.compile(r"(?=.)((photo|image|img|picture|file)s?)?(file)?(name|path|id|url)?")


@dataclass(eq=False)
class Column:
    """A column's 1-based number, its title ("" if it has none) and its cell in each data row."""

    number: int
    title: str
    cells: list[str]

    def __str__(self) -> str:
        return f'"{" ".join(self.title.split())}"' if self.title else f"{self.number}"


def get_title_key(title: str) -> str:
    """Return a column title without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", get_tag_key(title))


def read_columns(
    builder: TagTableBuilder, name_index: ImageNameIndex, image_column: str
) -> tuple[list[int], list[int], list[Column]]:
    """Return each data row's number and image index, and all columns but the image column."""
    path, count_images = builder.source, name_index.count_matched_images
    if not (rows := read_rows(path, lambda r: max(map(count_images, _get_columns(r)), default=0))):
        raise InputError(f"{path}: the table is empty. Add a row for each image, with its tags.")
    index = _find_image_column(rows[:SAMPLE_ROW_COUNT], name_index, image_column, str(path))
    start, header = _find_header(rows[:SAMPLE_ROW_COUNT], index, name_index, image_column)
    image_indices, body, skipped_rows = [], [], []
    for number, cells in rows[start:]:
        name, location = "".join(cells[index : index + 1]), f"{path}, row {number}"
        is_remark = re.match(r"#|```|(total|sum)$", cells[0] or name, re.IGNORECASE)
        if cells == header or (is_remark and not name_index.find_matches(name)):
            skipped_rows.append(number)
        elif not name:
            raise InputError(f"{location}: the image name is empty. Add it or remove the row.")
        elif (image_index := name_index.resolve_name(name, location)) is not None:
            image_indices.append(image_index)
            body.append((number, cells))
    builder.add_note("skipped these rows as headers, comments or totals", skipped_rows)
    if not body:
        raise InputError(f"{path}: no row names an image under {name_index.root}/. Add such rows.")
    columns = [Column(n, c[0], c[1:]) for n, c in enumerate(_get_columns([(0, header), *body]), 1)]
    columns = [c for c in columns if c.number != index + 1 and (c.title or any(c.cells))]
    return [number for number, _ in body], image_indices, columns


def _get_columns(rows: list[Row]) -> list[list[str]]:
    return list(map(list, zip_longest(*(cells for _, cells in rows), fillvalue="")))


def _find_image_column(rows: list[Row], name_index: ImageNameIndex, option: str, path: str) -> int:
    columns, key = _get_columns(rows), get_tag_key(option)
    if key.isdecimal() and 1 <= int(key) <= len(columns):
        return int(key) - 1
    if option:
        for index in (i for _, row in rows for i, c in enumerate(row) if get_tag_key(c) == key):
            return index
        raise InputError(f'{path}: no column "{option}". Check --image-column.')
    matches = [list(map(name_index.find_matches, cells)) for cells in columns]
    titles = [set(filter(_IMAGE_TITLE.fullmatch, map(get_title_key, c[:20]))) for c in columns]
    matching = {index for index, column in enumerate(matches) if any(column)}
    suffixed = {index for index, cells in enumerate(columns) if any(map(has_image_suffix, cells))}
    titled = {index for index, keys in enumerate(titles) if keys - {"id", "name"}}
    # Row numbers and flags also match images named 1.jpg, so a match alone ranks last.
    rules = [matching & suffixed & titled, matching & suffixed, matching & titled, suffixed, titled]
    rules += [{index for index in matching if titles[index]}, matching, {0}]
    first, *others = sorted(next(filter(None, rules)))
    if any(matches[index] != matches[first] for index in others):
        names = ", ".join(f"{index + 1} ({columns[index][0]!r})" for index in (first, *others))
        raise InputError(f"{path}: the columns {names} all name images. Pass --image-column.")
    return first


def _find_header(
    rows: list[Row], column: int, name_index: ImageNameIndex, option: str
) -> tuple[int, list[str]]:
    """Return the index of the first data row, and the header ([] if there is none)."""
    names = (columns := _get_columns(rows))[column]
    is_image = [has_image_suffix(name) or bool(name_index.find_matches(name)) for name in names]
    start = is_image.index(True) if any(is_image) else min(1, len(rows) - 1)
    for index in range(start, -1, -1):
        is_requested = not is_image[index] and option and names[index].lower() == option.lower()
        if is_requested or _IMAGE_TITLE.fullmatch(get_title_key(names[index])):
            return index + 1, rows[index][1]
    # Without a known title, a row that resembles data stays data, so that its name is checked.
    for index in range(start - 1, -1, -1):
        if set(rows[index][1]) - {"", names[index]}:  # Not a caption.
            is_repeated = any(cells[index] and cells[index] in cells[start:] for cells in columns)
            if names[index] in names[start:] or not (is_repeated or re.search(r"\d", names[index])):
                return index + 1, rows[index][1]
            start = index
    return start, []
