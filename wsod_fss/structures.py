"""Values and geometry that datasets and models share."""

from collections.abc import Sequence

import cv2
import numpy as np

WEAK_NEGATIVE = -2
"""An unknown tag of a class without known negatives; it counts as a down-weighted negative."""
CropBox = tuple[float, float, float, float]
"""xyxy, as fractions of the image's width and height."""
FULL_IMAGE_BOX: CropBox = (0.0, 0.0, 1.0, 1.0)
PSEUDO_MASK_SIZE = 112
"""The side of a pseudo label's mask, which covers the whole input image."""


def crop_image(image: np.ndarray, crop_box: CropBox) -> np.ndarray:
    """Return a view of at least one pixel of an (H, W, ...) array."""
    x1, y1, x2, y2 = np.rint(np.multiply(crop_box, image.shape[1::-1] * 2)).astype(int)
    return image[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]


def resize_image(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize to (height, width): area averaging down, bilinear up, as in training."""
    is_downscale = max(shape) < max(image.shape[:2])
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR
    return cv2.resize(image, shape[::-1], interpolation=interpolation)


def extract_crop(
    pyramid: Sequence[np.ndarray], crop_box: CropBox, shape: tuple[int, int]
) -> np.ndarray:
    """Crop and resize from the first of an image's ascending scales that has enough pixels."""
    x1, y1, x2, y2 = crop_box
    required = round(max(shape) / min(x2 - x1, y2 - y1))
    image = next((level for level in pyramid if max(level.shape) >= required), pyramid[-1])
    return resize_image(crop_image(image, crop_box), shape)


def compute_mask_box(mask: np.ndarray, min_area_ratio: float = 0.1) -> list[float]:
    """Return the normalized xyxy box of an (H, W) bool mask, or zeros if it is empty.

    Components under `min_area_ratio` of the largest one's area are ignored.
    """
    stats = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:]
    stats = stats[stats[:, 4] >= min_area_ratio * stats[:, 4].max(initial=0)]
    if not len(stats):
        return [0.0] * 4
    corners = np.r_[stats[:, :2].min(0), (stats[:, :2] + stats[:, 2:4]).max(0)]
    return (corners / (mask.shape[::-1] * 2)).tolist()
