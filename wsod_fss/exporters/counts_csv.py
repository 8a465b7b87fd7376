"""counts.csv: the number of objects of each class in each image."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence

from wsod_fss.exporters.labels import ImageLabels
from wsod_fss.fileio.text import escape_unprintable


def escape_csv_cell(text: str) -> str:
    """Make `text` encodable, and prefix an apostrophe if a spreadsheet would evaluate it."""
    text = escape_unprintable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_counts_csv(names: Sequence[str], images: Iterable[ImageLabels]) -> str:
    """Return a row per image and class, including those with a count of 0."""
    file, class_cells = io.StringIO(), list(map(escape_csv_cell, names))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["image", "class", "count"])
    for labels in images:
        counts = Counter(item[0] for item in labels.boxes or labels.instances or ())
        image_cell = escape_csv_cell(labels.name)
        writer.writerows([image_cell, cell, counts[k]] for k, cell in enumerate(class_cells))
    text = file.getvalue()
    # Without a byte order mark, Excel decodes the file in a legacy code page.
    return text if text.isascii() else f"\ufeff{text}"
