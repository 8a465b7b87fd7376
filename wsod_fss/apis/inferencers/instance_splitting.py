"""Separating a segmentation's touching objects.

SciPy and scikit-image are imported on use, so that `segment` loads them only with `--instances`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from wsod_fss.results import Instances, Segmentation


@dataclass
class InstanceSplitter:
    """A watershed on each component's distance to its boundary.

    Attributes:
        neck_ratio: two peaks are separate objects if the neck between them is lower than this
            share of the smaller one.
        closeup_radius: in an everyday image, a component whose radius exceeds this share of the
            image's side is a close-up, whose head or limbs must not become objects.
        closeup_ratios: its `neck_ratio`, and the lowest peak as a share of the highest.
        smoothing: the Gaussian's sigma, as a share of the component's radius.
        min_area_ratio: an instance under this share of a typical one's area is dropped. The typical
            one is the support object, or the query's own if that is smaller.
    """

    neck_ratio: float = 0.85
    closeup_radius: float = 0.05
    closeup_ratios: tuple[float, float] = (0.7, 0.6)
    smoothing: float = 0.2
    min_area_ratio: float = 0.25

    def split_component(self, mask: np.ndarray, closeup_radius: float) -> np.ndarray:
        """Label the instances of one (h, w) bool component from 1. The radius is in cells."""
        from skimage.morphology import h_maxima
        from skimage.segmentation import watershed

        distances = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)
        height = distances[1:-1, 1:-1]
        height = cv2.GaussianBlur(height, (0, 0), max(self.smoothing * distances.max(), 0.5))
        padded = np.pad(np.log(height * mask + 1e-3), 1, constant_values=-10)
        is_closeup = distances.max() > closeup_radius
        neck_ratio, peak_ratio = self.closeup_ratios if is_closeup else (self.neck_ratio, 0)
        peaks = h_maxima(padded, -np.log(neck_ratio))[1:-1, 1:-1]
        peaks[height < peak_ratio * height.max()] = 0
        return watershed(-height, cv2.connectedComponents(peaks * mask)[1], 2, mask=mask)

    def label_instances(self, mask: np.ndarray, is_everyday: bool) -> np.ndarray:
        """Label the instances of an (h, w) bool mask from 1."""
        from scipy.ndimage import find_objects

        closeup_radius = self.closeup_radius * max(mask.shape) if is_everyday else np.inf
        count, ids = cv2.connectedComponents(mask.view(np.uint8))
        for index, region in enumerate(find_objects(ids), 1):
            parts = self.split_component(ids[region] == index, closeup_radius)
            np.copyto(ids[region], parts + count - 2, where=parts > 1)
            count += max(parts.max() - 1, 0)
        return ids

    def _iterate_instances(
        self, result: Segmentation, label: int, is_everyday: bool
    ) -> Iterator[tuple[list[int], np.ndarray, float]]:
        """Yield one class's boxes, cropped masks and mean scores, at the image's resolution."""
        from scipy.ndimage import find_objects, maximum_filter

        score_map = result.score_maps[label]
        ids = self.label_instances(score_map > 0.5, is_everyday)
        # Upsampling can extend a mask into the neighboring cells.
        grown = np.where(ids, ids, maximum_filter(ids, 3))
        # The cell of each row and column of pixels.
        rows, columns = (
            ((np.arange(length) + 0.5) * cells / length).astype(int)
            for cells, length in zip(ids.shape, result.size, strict=True)
        )
        for index, region in enumerate(find_objects(grown), 1):
            y1, y2 = np.searchsorted(rows, [region[0].start, region[0].stop])
            x1, x2 = np.searchsorted(columns, [region[1].start, region[1].stop])
            cells = np.ix_(rows[y1:y2] - region[0].start, columns[x1:x2] - region[1].start)
            mask = (grown[region] == index)[cells] & (result.mask[y1:y2, x1:x2] == label + 1)
            if mask.any():
                x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
                box = [x1 + x, y1 + y, x1 + x + width, y1 + y + height]
                score = score_map[region][ids[region] == index].mean() * result.presence[label]
                yield box, mask[y : y + height, x : x + width], score

    def __call__(
        self, result: Segmentation, object_sizes: Sequence[float], shifts: Sequence[float]
    ) -> Instances:
        """Each class has its support object's size, in pixels, and its domain shift."""
        rows = []
        for label, object_size in enumerate(object_sizes):
            if found := list(self._iterate_instances(result, label, shifts[label] < 0.5)):
                areas = np.array([np.count_nonzero(mask) for _, mask, _ in found])
                typical = np.quantile(areas, 0.5, weights=areas, method="inverted_cdf")
                is_kept = areas >= self.min_area_ratio * min(typical, object_size**2)
                rows += [(*row, label) for row, kept in zip(found, is_kept, strict=True) if kept]
        rows.sort(key=lambda row: -row[2])
        boxes, masks, scores, labels = zip(*rows, strict=True) if rows else [()] * 4
        arrays = np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32)
        return Instances(result.size, *arrays, np.array(labels, int), list(masks))
