"""Converting masks to polygons."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from wsod_fss.exporters.labels import ImageLabels, Region

IMAGE_TOLERANCE_RATIO = 0.001
"""The maximum distance of a polygon from its contour, relative to the image's long side."""
CONTOUR_TOLERANCE_RATIO = 0.02
"""The same, relative to the contour's long side, so that small objects keep their shape."""


def iterate_region_polygons(
    labels: ImageLabels, along_edges: bool = False
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield a (points, 2) xy polygon per instance or, without instances, per connected component.

    The points are pixel indices; a component one pixel wide then has no polygon, unless it is an
    entire instance. With `along_edges`, they are continuous coordinates, as COCO expects.
    """
    tolerance = IMAGE_TOLERANCE_RATIO * max(labels.height, labels.width)
    for region in labels.object_regions:
        (rows, columns), pixels = labels.decode_region(region)
        mask = pixels.view(np.uint8)
        polygons = _find_polygons(_mark_corners(mask) if along_edges else mask, tolerance)
        if labels.instances is not None:
            polygons = polygons or [p - 0.5 for p in _find_polygons(_mark_corners(mask), tolerance)]
            polygons = [_join_rings(polygons[0], polygons[1:])]
        for polygon in polygons:
            yield region, np.add(polygon, (columns.start, rows.start))


def _mark_corners(mask: np.ndarray) -> np.ndarray:
    """(h, w) -> (h + 1, w + 1): grid point (x, y) is set if it is a foreground pixel's corner."""
    padded = cv2.copyMakeBorder(mask, 0, 1, 0, 1, cv2.BORDER_CONSTANT, value=0)
    return cv2.dilate(padded, np.ones((2, 2), np.uint8), dst=padded, anchor=(1, 1))


def _find_polygons(mask: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """Return a polygon for each component whose contour has at least 3 points."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for index, contour in enumerate(contours):
        if len(contour) >= 3:
            long_side = max(cv2.boundingRect(contour)[2:])
            epsilon = min(tolerance, CONTOUR_TOLERANCE_RATIO * long_side)
            ring = cv2.approxPolyDP(contour, epsilon, True)
            parent = int(hierarchy[0, index, 3])
            rings[parent][index] = (ring if len(ring) >= 3 else contour).reshape(-1, 2)
    return [_join_rings(ring, list(rings[index].values())) for index, ring in rings[-1].items()]


def _join_rings(exterior: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """Connect holes or further components to `exterior` with zero-width bridges, as one ring."""
    anchors = [int(np.square(exterior - ring[0], dtype=float).sum(1).argmin()) for ring in others]
    parts, start = [], 0
    for anchor, ring in sorted(zip(anchors, others, strict=True), key=lambda pair: pair[0]):
        parts += [exterior[start : anchor + 1], ring, ring[:1]]
        start = anchor
    return np.concatenate([*parts, exterior[start:]])
