"""Formatting metrics as Markdown tables."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from wsod_fss.fileio.text import escape_unprintable

# An underscore between letters or digits is not markup, so names like wccn_voc stay readable.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    """Escape `text` so that it renders literally within a line or a table cell."""
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return an aligned table. Floats have one decimal, and other cells are literal text."""
    cells = [[_format_cell(value) for value in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def _format_cell(value: Any) -> str:
    return f"{value:.1f}" if isinstance(value, float) else escape_markdown(str(value))


def format_metrics_table(metrics: dict[str, Any]) -> str:
    """Return the dataset description, a table of per-class metrics and a table of the totals."""
    columns = {"IoU" if "mIoU" in metrics else "AP": "per_class", "CorLoc": "per_class_CorLoc"}
    per_class = {title: metrics[key] for title, key in columns.items() if key in metrics}
    names = dict.fromkeys(name for values in per_class.values() for name in values)
    rows = [[name, *(values.get(name, "") for values in per_class.values())] for name in names]
    totals = {name: value for name, value in metrics.items() if isinstance(value, float)}
    tables = [format_markdown_table(["class", *per_class], rows)] if rows else []
    if totals:
        tables.append(format_markdown_table(list(totals), [list(totals.values())]))
    return "\n\n".join([str(metrics.get("data")), *tables])
