"""Reading CSV, TSV and xlsx files as rows of text."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_bytes, read_text

Row = tuple[int, list[str]]  # The 1-based row number and the cells.
SAMPLE_ROW_COUNT = 200


def read_rows(path: Path, count_images: Callable[[list[Row]], int]) -> list[Row]:
    """Read the non-empty rows, from the sheet or with the delimiter that yields image names."""
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers"):
        sheets = _read_workbook(path)
        titles = [title for title, rows in sheets.items() if count_images(rows[:SAMPLE_ROW_COUNT])]
        if len(titles) > 1:
            raise InputError(f"{path}: the sheets {titles} all list images. Hide all but one.")
        return sheets[titles[0]] if titles else max(sheets.values(), key=len, default=[])
    text = read_text(path)

    def count_split_rows(delimiter: str) -> tuple[int, int]:
        sample = islice(_parse_csv(text[:100_000], delimiter, path, False), SAMPLE_ROW_COUNT)
        rows = [row for row in sample if len(row[1]) > 1]
        return count_images(rows), len(rows) if delimiter != " " else 0

    return list(_parse_csv(text, max("\t,;| ", key=count_split_rows), path, True))


def _parse_csv(text: str, delimiter: str, path: Path, strict: bool) -> Iterator[Row]:
    lines, number = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for number, cells in enumerate(reader, 1):
            if any(stripped := list(map(str.strip, cells))):
                yield number, stripped
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: invalid CSV ({error}). Fix quoting.") from None


def _read_workbook(path: Path) -> dict[str, list[Row]]:
    from openpyxl import load_workbook  # Deferred: every pipeline imports this module.

    content = io.BytesIO(read_bytes(path))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Dropped styles.
            sheets = load_workbook(content, read_only=True, data_only=True).worksheets
            return {s.title: _read_worksheet(s) for s in sheets if s.sheet_state == "visible"}
    except Exception as error:  # Zip, XML and openpyxl errors share no base class.
        raise InputError(f"{path}: not an xlsx file ({error}). Save it as xlsx or CSV.") from None


def _read_worksheet(sheet: Any) -> list[Row]:
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # Some programs declare dimensions that are too small.
    rows = [["" if v is None else str(v).strip() for v in row] for row in sheet.values]
    width = max(map(len, rows), default=0)
    # Read-only mode omits merged ranges, and the full mode allocates every cell of the sheet.
    with sheet._get_source() as source:
        references = re.findall(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", source.read())
    for left, top, right, bottom in (range_boundaries(r.decode()) for r in references):
        value = "".join(cell for row in rows[top - 1 : top] for cell in row[left - 1 : left])
        for row in rows[top - 1 : bottom] if value else ():
            row += [""] * (min(right, width) - len(row))
            row[left - 1 : right] = [value] * len(row[left - 1 : right])
    return [(number, row) for number, row in enumerate(rows, 1) if any(row)]
