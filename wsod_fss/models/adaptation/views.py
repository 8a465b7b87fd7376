"""The support object's size, and augmented crops of the support at the scale of the queries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from wsod_fss.models.segmentors.structures import SupportSource
from wsod_fss.registry import MODELS
from wsod_fss.structures import resize_image

MAX_MEASURED_PIXELS = 1_000_000


def _subsample_foreground(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the foreground inside its box, that box's xy corner, and the sampling stride."""
    foreground = (mask == 1).view(np.uint8)
    stride = int(np.sqrt(cv2.countNonZero(foreground) / MAX_MEASURED_PIXELS)) + 1
    x, y, width, height = cv2.boundingRect(foreground)
    return foreground[y : y + height : stride, x : x + width : stride], np.array([x, y]), stride


def measure_object_size(masks: Sequence[np.ndarray]) -> float:
    """The median square root of the components' areas, in pixels, weighted by that same size."""
    sizes = []
    for foreground, _, stride in map(_subsample_foreground, masks):
        areas = cv2.connectedComponentsWithStats(np.ascontiguousarray(foreground))[2][1:, 4]
        sizes += (stride * np.sqrt(areas)).tolist()
    return float(np.quantile(sizes, 0.5, weights=np.array(sizes), method="inverted_cdf"))


@MODELS.register_module()
@dataclass
class SupportViews:
    """Crops a support as a query of its size would be tiled, so both show objects at one scale.

    Attributes:
        tile_ratio: a tile's side, in object sizes. At 14, an object spans 2.6 of 36 patches.
        min_tile_size: in pixels.
        tile_tolerance: an image is tiled once its long side exceeds this many tile sides.
        augmentations: for each view, the object's position in it from 0 to 1, the crop's relative
            size, and the flipped axes (0 is vertical).
        negative_views: the most crops of one negative image, along each axis.
    """

    tile_ratio: float = 14.0
    min_tile_size: int = 320
    tile_tolerance: float = 1.4
    augmentations: Sequence[tuple[float, float, Sequence[int]]] = ((0.5, 1, ()), (0.25, 0.85, (1,)))
    negative_views: int = 2

    def compute_tile_size(self, object_size: float) -> int:
        """Return the side, in pixels, of a tile that shows objects of this size well.

        It is rounded to half an octave, so that similar supports reuse the same tiles' features.
        """
        octaves = np.log2(max(self.tile_ratio * object_size / self.min_tile_size, 1))
        return int(self.min_tile_size * 2 ** (np.rint(2 * octaves) / 2))

    def _get_window(self, size: np.ndarray, tile_size: int) -> np.ndarray:
        return np.minimum(size, tile_size) if size.max() > self.tile_tolerance * tile_size else size

    def crop_support(
        self, source: SupportSource, tile_size: int, shape: tuple[int, int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the image and the mask of each view, resized to `shape`."""
        size = np.array(source.mask.shape[::-1])
        foreground, origin, stride = _subsample_foreground(source.mask)
        points = origin + stride * np.argwhere(foreground)[:, ::-1]
        for position, scale, axes in self.augmentations:
            extent = np.minimum(self._get_window(size, tile_size) * scale, size)
            anchor = points[min(int(position * len(points)), len(points) - 1)]
            corner = np.clip(anchor - extent * position, 0, size - extent)
            x1, y1, x2, y2 = np.rint(np.r_[corner, corner + extent]).astype(int)
            image = resize_image(np.ascontiguousarray(source.image[y1:y2, x1:x2]), shape)
            mask = cv2.resize(
                source.mask[y1:y2, x1:x2], shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            yield np.flip(image, tuple(axes)).copy(), np.flip(mask, tuple(axes)).copy()

    def crop_negative(
        self, image: np.ndarray, tile_size: int, shape: tuple[int, int]
    ) -> Iterator[np.ndarray]:
        """Yield evenly spaced views of an image that shows none of the classes."""
        size = np.array(image.shape[1::-1])
        width, height = window = self._get_window(size, tile_size)
        counts = np.ceil(size / window).clip(max=self.negative_views).astype(int)
        for y in np.linspace(0, size[1] - height, counts[1]).astype(int):
            for x in np.linspace(0, size[0] - width, counts[0]).astype(int):
                yield resize_image(image[y : y + height, x : x + width], shape)
