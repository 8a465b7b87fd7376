"""Choosing the input size and the config of `fit` from the images, tags and object sizes."""

from collections.abc import Callable

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN

DEFAULT_SIZE, MIN_SIZE, SIZE_STEP, PATCH_SIZE = 448, 224, 56, 14
MAX_UPSCALING = 1.7
MAX_PATCHES = 1600
"""The most patches that an enlarged image of the typical aspect ratio has."""
MIN_OBJECT_SIDE = 6.5
"""Objects with fewer patches on a side need an enlarged image."""
MIN_SCENE_CLASSES = 1.25
MINED_CONFIGS = ("wccn_dinov2_mined_custom.py", "wccn_dinov2_mined_sam_custom.py")
SCENE_CONFIGS = ("wccn_dinov2_voc.py", "wccn_dinov2_sam_voc.py")
"""Without and with SAM."""


def choose_input_size(shapes: np.ndarray, measure_object_side: Callable[[int], float]) -> int:
    """Return the long side in px that images of the (N, 2) `shapes` are resized to.

    `measure_object_side` returns a typical object's side, in patches, at a given input size.
    """
    long_sides = shapes.max(axis=1)
    limit = max(MAX_UPSCALING * np.median(long_sides), MIN_SIZE)
    enlarged = PATCH_SIZE * np.sqrt(
        MAX_PATCHES * min(np.median(long_sides / shapes.min(axis=1)), 4)
    )
    default, enlarged = (
        SIZE_STEP * round(min(size, limit) / SIZE_STEP) for size in (DEFAULT_SIZE, enlarged)
    )
    is_small = enlarged > default and measure_object_side(default) < MIN_OBJECT_SIDE
    return int(enlarged if is_small else default)


def choose_configs(
    tags: np.ndarray, size: int, measure_object_side: Callable[[int], float]
) -> tuple[str, str]:
    """Return `SCENE_CONFIGS` if large objects of several classes share the images.

    Mining finds a large object by its contrast with the image's border, which does not separate a
    rider from a horse. In the other recipe the classes compete for each location.
    """
    known_ratio = (tags != UNKNOWN).mean() if (tags == ABSENT).any() else 1
    is_multi_label = (tags == PRESENT).sum() / known_ratio / len(tags) >= MIN_SCENE_CLASSES
    is_large = is_multi_label and measure_object_side(min(size, DEFAULT_SIZE)) >= MIN_OBJECT_SIDE
    return SCENE_CONFIGS if is_large else MINED_CONFIGS


def compute_typical_side(boxes: np.ndarray, labels: np.ndarray) -> float:
    """Return the median over classes of each one's median root area of (N, 4) xyxy `boxes`."""
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    return float(np.median([np.median(sides[labels == k]) for k in np.unique(labels)] or [np.inf]))
