"""Progress bars. This module does not import torch, so that every layer can use it."""

import os
import sys
from collections.abc import Iterable

from tqdm import tqdm


def create_progress_bar(
    items: Iterable | None, title: str, total: int, initial: int, shown: bool
) -> tqdm:
    """Create a bar that appears after 2 s and, unless stderr is a terminal, updates every 30 s.

    tqdm's `TQDM_MININTERVAL` environment variable overrides that interval.
    """
    interval_seconds = float(os.environ.get("TQDM_MININTERVAL", 0.2 if sys.stderr.isatty() else 30))
    return tqdm(
        items,
        title,
        total,
        initial=initial,
        delay=2,
        mininterval=interval_seconds,
        disable=not shown,
    )
