"""Shapes and their rasterization. Coordinates are continuous 0-based pixels."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pycocotools import mask as coco_mask

Size: TypeAlias = tuple[int, int]
"""(H, W) in pixels."""
Box: TypeAlias = tuple[float, float, float, float]
"""(x1, y1, x2, y2) in pixels."""

# Rasterizing a polygon takes memory in proportion to its perimeter, even outside the image.
MAX_COORDINATE = 1_000_000
_ELLIPSE_VERTEX_COUNT = 180
# Translating a polygon bounds the cost in a large image, but changes pycocotools' rounding. Images
# up to this side, which include all of COCO's, are therefore rasterized without translation.
_ORIGIN_STEP = 1024


class MaskPatch(NamedTuple):
    """A mask cropped to its extent: `pixels` is bool, with the shape of `image[slices]`."""

    slices: tuple[slice, slice]
    pixels: np.ndarray


class Shape(NamedTuple):
    """The parsed geometry of one object.

    Attributes:
        box: The xyxy bounding box.
        rasterize: Computes the mask for an image size. None if there is only a box.
        has_area: False for points and lines.
        mask_size: The (H, W) of a mask that is stored at the full image size.
    """

    box: Box
    rasterize: Callable[[Size], MaskPatch] | None = None
    has_area: bool = True
    mask_size: Size | None = None


def parse_points(values: Any) -> np.ndarray:
    """Convert flat or paired xy coordinates to a (num_points, 2) float64 array."""
    coordinates = np.array(values, np.float64)
    if not coordinates.size or coordinates.size % 2:
        raise ValueError(f"expected x, y pairs, got {coordinates.size} coordinates")
    if not np.abs(coordinates).max() <= MAX_COORDINATE:
        raise ValueError(f"a coordinate is not a number from -{MAX_COORDINATE} to {MAX_COORDINATE}")
    return coordinates.reshape(-1, 2)


def compute_bounding_box(points: np.ndarray) -> Box:
    """Return the xyxy box of (num_points, 2) points."""
    (x1, y1), (x2, y2) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return x1, y1, x2, y2


def create_polygon_shape(polygons: Sequence[np.ndarray]) -> Shape:
    """Create the union of (num_points, 2) polygons. One with under 3 points has no area."""
    valid_polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    box = compute_bounding_box(np.concatenate(valid_polygons or polygons))
    if not valid_polygons:
        return Shape(box, has_area=False)
    return Shape(box, partial(_rasterize_polygons, valid_polygons, box))


def create_bitmap_shape(pixels: np.ndarray, left: int, top: int) -> Shape:
    """Create a shape from an (h, w) bool mask whose first pixel is at (`left`, `top`)."""
    box = left, top, left + pixels.shape[1], top + pixels.shape[0]

    def crop_to_image(size: Size) -> MaskPatch:
        slices, (height, width) = clip_box(box, size)
        return MaskPatch(slices, pixels[max(0, -top) :, max(0, -left) :][:height, :width])

    return Shape(box, crop_to_image)


def compute_ellipse_points(center: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Approximate an axis-aligned ellipse by a (num_points, 2) polygon."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return center + radii * np.column_stack([np.cos(angles), np.sin(angles)])


def rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate (num_points, 2) points clockwise about their mean."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    center = points.mean(axis=0)
    return parse_points((points - center) @ np.array([[cosine, sine], [-sine, cosine]]) + center)


def clip_box(box: Sequence[int], size: Size) -> tuple[tuple[slice, slice], Size]:
    """Return the (row, column) slices of an integer xyxy box inside the image, and their size."""
    x1, y1, x2, y2 = (
        min(max(0, value), limit) for value, limit in zip(box, size[::-1] * 2, strict=True)
    )
    return (slice(y1, y2), slice(x1, x2)), (y2 - y1, x2 - x1)


def rasterize_box(box: Box, size: Size) -> MaskPatch:
    """Fill an xyxy box, rounded to whole pixels."""
    slices, patch_size = clip_box([round(value) for value in box], size)
    return MaskPatch(slices, np.broadcast_to(True, patch_size))


def decode_rle(rle: Any) -> np.ndarray:
    """Decode COCO's compressed RLE to an (H, W) bool mask."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return coco_mask.decode(rle).astype(bool)


def _rasterize_polygons(polygons: Sequence[np.ndarray], box: Box, size: Size) -> MaskPatch:
    slices, patch_size = clip_box([*map(math.floor, box[:2]), *map(math.ceil, box[2:])], size)
    if not min(patch_size):
        return MaskPatch(slices, np.zeros(patch_size, bool))
    top, left = (axis.start % _ORIGIN_STEP for axis in slices)
    origin = slices[1].start - left, slices[0].start - top
    coordinates = [(polygon - origin).ravel().tolist() for polygon in polygons]
    rles = coco_mask.frPyObjects(coordinates, top + patch_size[0], left + patch_size[1])
    return MaskPatch(slices, decode_rle(coco_mask.merge(rles))[top:, left:].copy())
