"""Charts, as the content of PNG files."""

import io
import math
import warnings
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from wsod_fss.fileio.text import escape_unprintable

MAX_LABEL_LENGTH = 24


def plot_precision_recall(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> bytes:
    """Draw a subplot for each class's (precision, recall)."""
    columns = min(5, len(curves))
    rows = math.ceil(len(curves) / columns)
    figure = Figure((2.2 * columns + 0.4, 2 * rows + 0.4), layout="constrained")
    for position, (name, (precision, recall)) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, position, xlim=(0, 1), ylim=(0, 1.03))
        axes.set_title(_format_label(name), parse_math=False)
        axes.plot(recall, precision)
        axes.grid(alpha=0.3)
    figure.supxlabel("recall")
    figure.supylabel("precision")
    return _encode_png(figure)


def plot_class_scores(scores: Mapping[str, float], title: str) -> bytes:
    """Draw a bar for each class's score, from 0 to 100."""
    figure = Figure((6, 0.3 * len(scores) + 0.9), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 110), xlabel=title)
    axes.bar_label(axes.barh(range(len(scores)), list(scores.values())), fmt="%.1f", padding=3)
    axes.set_yticks(range(len(scores)), list(map(_format_label, scores)), parse_math=False)
    axes.invert_yaxis()
    return _encode_png(figure)


def _format_label(name: str) -> str:
    label = escape_unprintable(name)
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…"


def _encode_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format="png", dpi=150)
    return file.getvalue()
