"""YOLO label files: boxes from a detector, polygons from a segmenter."""

from collections.abc import Iterator

import numpy as np

from wsod_fss.exporters.labels import ImageLabels
from wsod_fss.exporters.polygons import iterate_region_polygons


def format_yolo_labels(labels: ImageLabels) -> str:
    """Return one line per object: its 0-based class, then coordinates normalized to [0, 1]."""
    size = (labels.width, labels.height)
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in (points / size).ravel())}\n"
        for label, points in _iterate_rows(labels)
    )


def _iterate_rows(labels: ImageLabels) -> Iterator[tuple[int, np.ndarray]]:
    for label, _, (x1, y1, x2, y2) in labels.boxes or ():
        yield label, np.array([[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]])
    if labels.boxes is None:
        for region, polygon in iterate_region_polygons(labels):
            yield region.label, polygon + 0.5
