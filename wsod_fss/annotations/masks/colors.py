"""Separation of a mask's label colors from the colors that blur and compression add.

`pixels` is (H, W, C) uint8 throughout, with 1 or 3 channels. The distance between two colors is
their largest absolute difference in any channel.
"""

from functools import reduce
from itertools import combinations

import cv2
import numpy as np

# Colors within this distance are indistinguishable in a noisy mask.
NOISE_THRESHOLD = 40
# The largest number of colors that are read as classes.
MAX_COLOR_COUNT = 64

_MAX_SAMPLE_COUNT = 200_000


def find_unique_colors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the sorted (n, C) colors and the (H, W) index map, or None if n > MAX_COLOR_COUNT."""
    packed = pack_colors(pixels)
    codes = np.flatnonzero(np.bincount(packed.ravel()))
    if len(codes) > MAX_COLOR_COUNT:
        return None
    lookup_table = np.zeros(codes[-1] + 1, np.uint8)
    lookup_table[codes] = np.arange(len(codes))
    return _unpack_colors(codes, pixels.shape[2]), lookup_table[packed]


def find_artifact_colors(
    pixels: np.ndarray, index_map: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two (n,) bool arrays: which colors are edge blends, and which are speckle noise."""
    counts = np.bincount(index_map.ravel())
    low, high = _compute_local_range(pixels)
    is_intermediate = ((low < pixels) & (pixels < high)).any(axis=2)
    is_blend = np.bincount(index_map[is_intermediate], minlength=len(counts)) >= 0.8 * counts
    has_interior = np.bincount(index_map[(low == high).all(axis=2)], minlength=len(counts)) > 0
    is_speckle = np.zeros(len(counts), bool)
    for index in np.flatnonzero(~has_interior & ~is_blend):
        component_count = cv2.connectedComponents((index_map == index).view(np.uint8))[0] - 1
        is_speckle[index] = counts[index] < 4 * component_count
    return is_blend, is_speckle


def is_instance_map(ids: np.ndarray) -> bool:
    """Return whether an (H, W) array holds instance ids on a background of 0.

    Each instance is a compact constant region. The levels of a soft mask are thin or scattered,
    or they form a ramp in which each level borders the next.
    """
    values = np.unique(ids)
    instance_count = len(values) - 1
    if values[0] != 0 or instance_count < 2:
        return False
    ranks = np.searchsorted(values, ids).astype(np.int32)
    corner, *neighbors = ranks[:-1, :-1], ranks[:-1, 1:], ranks[1:, :-1], ranks[1:, 1:]
    is_constant = reduce(np.logical_and, (corner == other for other in neighbors), corner > 0)
    block_counts = np.bincount(corner[is_constant], minlength=len(values))
    is_compact = (4 * block_counts >= np.bincount(ranks.ravel()))[1:]
    component_count = cv2.connectedComponents(is_constant.view(np.uint8), connectivity=4)[0] - 1
    if is_compact.mean() < 0.8 or component_count > 2 * instance_count:
        return False
    edges = np.concatenate(
        [np.stack([corner[corner != other], other[corner != other]]) for other in neighbors[:2]],
        axis=1,
    )
    low, high = edges.min(axis=0), edges.max(axis=0)
    background_neighbor_count = len(np.unique(high[low == 0]))
    return bool(2 * background_neighbor_count > instance_count or (high - low).mean() > 3)


def quantize_colors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the (n, C) label colors and (H, W) index map of a soft or compressed mask.

    Returns None if `pixels` has the color distribution of a natural image.
    """
    low, high = _compute_local_range(pixels)
    is_uniform = (high - low).max(axis=2) <= 16
    samples = _subsample_colors(pixels.reshape(-1, pixels.shape[2]))
    colors = _find_color_modes(_subsample_colors(pixels[is_uniform]))
    colors = [color for color in colors if not _is_gradient_color(color, colors, samples)]
    if not colors:
        colors = [samples[samples.sum(axis=1).argmin()]]
    if len(colors) == 1:  # A thin or blurred object has no uniform region.
        distances = _compute_distances(pixels, colors[0])
        if distances.max() > NOISE_THRESHOLD:
            farthest = pixels[distances >= 0.9 * distances.max()]
            colors.append(np.median(farthest, axis=0).astype(np.uint8))
    if len(colors) > MAX_COLOR_COUNT or _is_natural_image(samples, colors):
        return None
    colors.sort(key=tuple)
    index_map = np.zeros(is_uniform.shape, np.uint8)
    min_cost = np.full(is_uniform.shape, 1024, np.int16)
    for index, color in enumerate(colors):
        cost = _compute_distances(pixels, color).astype(np.int16)
        if len(colors) > 2:
            # A blend of two colors can equal a third, so penalize a color far from its interior.
            interior = (is_uniform & (cost <= NOISE_THRESHOLD // 2)).view(np.uint8)
            cost[cv2.dilate(interior, np.ones((25, 25), np.uint8)) == 0] += 2 * NOISE_THRESHOLD
        index_map[cost < min_cost] = index
        np.minimum(min_cost, cost, out=min_cost)
    return np.array(colors), index_map


def find_outlier_pixels(
    pixels: np.ndarray, colors: np.ndarray, index_map: np.ndarray
) -> np.ndarray:
    """Return an (H, W) bool mask of the pixels that are no blend of two of the (n, C) `colors`."""
    residuals = cv2.absdiff(pixels, colors[index_map]).reshape(pixels.shape)
    is_outlier = residuals.max(axis=2) > NOISE_THRESHOLD
    if len(colors) > 1:
        distances = _compute_blend_distances(pixels[is_outlier], list(colors))
        is_outlier[is_outlier] = distances > NOISE_THRESHOLD
    return is_outlier


def is_image_copy(pixels: np.ndarray, image: np.ndarray) -> bool:
    """Return whether RGB `pixels` are `image` itself, or a part of it on a uniform background."""
    pairs = _subsample_colors(np.concatenate([pixels, image], axis=2).reshape(-1, 6))
    codes, counts = np.unique(pack_colors(pairs[:, :3]), return_counts=True)
    background = _unpack_colors(codes, 3)[counts.argmax()]
    is_foreground = _compute_distances(pairs[:, :3], background) > NOISE_THRESHOLD // 2
    foreground = pairs[is_foreground].astype(np.int16)
    if len(codes) <= MAX_COLOR_COUNT or not len(foreground):
        return False
    # A mask's color can equal the object's by chance, so compare only the texture.
    deviations = np.abs(foreground[:, :3] - np.median(foreground[:, :3], axis=0)).max(axis=1)
    texture = foreground[deviations > 6]
    if len(texture) < 0.15 * len(foreground):
        return False
    return bool(np.median(np.abs(texture[:, :3] - texture[:, 3:]).max(axis=1)) <= 6)


def pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Pack (..., C) uint8 colors into (...) int32 codes, first channel most significant."""
    packed = np.zeros(pixels.shape[:-1], np.int32)
    for channel in np.moveaxis(pixels, -1, 0):
        packed <<= 8
        packed |= channel
    return packed


def _unpack_colors(codes: np.ndarray, channel_count: int) -> np.ndarray:
    return (codes[:, None] >> 8 * np.arange(channel_count)[::-1] & 255).astype(np.uint8)


def _find_color_modes(samples: np.ndarray) -> list[np.ndarray]:
    """Return the narrow peaks of the color histogram, most frequent first."""
    codes, counts = np.unique(pack_colors(samples), return_counts=True)
    colors = _unpack_colors(codes, samples.shape[1])
    remaining_counts = counts.copy()
    modes = []
    while remaining_counts.any():
        color = colors[remaining_counts.argmax()]
        distances = _compute_distances(colors, color)
        peak_count = counts[distances <= 6].sum()
        if peak_count >= 9 and peak_count >= 0.6 * counts[distances <= 30].sum():
            modes.append(color)
        remaining_counts[distances <= NOISE_THRESHOLD] = 0
    return modes


def _is_gradient_color(color: np.ndarray, colors: list[np.ndarray], samples: np.ndarray) -> bool:
    """Return whether `color` is a broad mode between two others, as on a blurred thin part."""
    others = [other for other in colors if other is not color]
    if len(others) < 2 or _compute_blend_distances(color[None], others)[0] > 16:
        return False
    distances = _compute_distances(samples, color)
    return bool((distances <= 8).sum() < 0.55 * (distances <= NOISE_THRESHOLD).sum())


def _is_natural_image(samples: np.ndarray, colors: list[np.ndarray]) -> bool:
    distances = np.array([_compute_distances(samples, color) for color in colors])
    if samples.shape[1] == 1:
        return bool((distances.min(axis=0) <= NOISE_THRESHOLD // 2).mean() < 0.4)
    if (distances.min(axis=0) <= 8).mean() < 0.5:
        return True
    # Apart from its most frequent color, a mask has only label colors and their blends.
    foreground = samples[distances[0] > NOISE_THRESHOLD]
    if len(colors) == 1 or not len(foreground):
        return False
    return bool((_compute_blend_distances(foreground, colors) > NOISE_THRESHOLD).mean() > 0.3)


def _compute_blend_distances(samples: np.ndarray, colors: list[np.ndarray]) -> np.ndarray:
    """Return the distance of each (n, C) sample to the nearest blend of two `colors`."""

    def compute_segment_distances(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        direction = end.astype(np.float32) - start
        offsets = samples.astype(np.float32) - start
        weights = (offsets @ direction / (direction @ direction)).clip(0, 1)
        return np.abs(offsets - weights[:, None] * direction).max(axis=1)

    return reduce(np.minimum, (compute_segment_distances(*p) for p in combinations(colors, 2)))


def _compute_distances(pixels: np.ndarray, color: np.ndarray) -> np.ndarray:
    distances = np.zeros(pixels.shape[:-1], np.uint8)
    for channel, level in zip(np.moveaxis(pixels, -1, 0), color, strict=True):
        np.maximum(
            distances, np.maximum(channel, level) - np.minimum(channel, level), out=distances
        )
    return distances


def _compute_local_range(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kernel = np.ones((5, 5), np.uint8)
    low, high = cv2.erode(pixels, kernel), cv2.dilate(pixels, kernel)
    return low.reshape(pixels.shape), high.reshape(pixels.shape)


def _subsample_colors(colors: np.ndarray) -> np.ndarray:
    if len(colors) <= _MAX_SAMPLE_COUNT:
        return colors
    return colors[np.random.default_rng(0).integers(len(colors), size=_MAX_SAMPLE_COUNT)]
