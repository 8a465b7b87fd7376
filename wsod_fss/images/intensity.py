"""The intensity rule: a linear map from any sample type to 8 bits."""

import numpy as np

OUTLIER_PERCENTILES = (0.1, 99.9)
OUTLIER_DISTANCE = 4
"""A value is an outlier if it lies this many inter-percentile ranges beyond the percentiles."""
MIN_NOMINAL_RANGE_RATIO = 1 / 8
"""Values that span less of their nominal range are stretched instead."""

_PERCENTILE_SAMPLE_COUNT = 1 << 20
_CHUNK_ROW_COUNT = 256


def scale_to_uint8(array: np.ndarray, nodata: float | None = None) -> np.ndarray:
    """Map an (H, W) or (H, W, C) array to uint8, with one range for all channels.

    uint8 is returned unchanged. NaN, infinite and `nodata` values become 0.
    """
    if array.dtype == np.uint8:
        return array
    if array.dtype == bool:
        return array * np.uint8(255)
    is_valid = np.isfinite(array)
    if nodata is not None:
        is_valid &= array != nodata
    scaled = np.zeros(array.shape, np.uint8)
    if not is_valid.any():
        return scaled
    low, high = compute_display_range(array.ravel() if is_valid.all() else array[is_valid])
    for start in range(0, len(array), _CHUNK_ROW_COUNT):  # Bounds the float64 temporaries.
        rows = slice(start, start + _CHUNK_ROW_COUNT)
        chunk = np.where(is_valid[rows], array[rows].astype(np.float64), low).clip(low, high)
        scaled[rows] = np.rint((chunk - low) * (255 / (high - low)))
    return scaled


def compute_display_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values that map to 0 and 255, for a 1-D array of finite values.

    This is the nominal range (0 to 1 for floats, 0 to 2**bits - 1 for integers of 8 to 16 bits)
    if the values span enough of it, and otherwise their minimum and maximum. Outliers are ignored.
    """
    low, high = _compute_inlier_range(values)
    nominal_high = None
    if low >= 0 and high <= 1 and values.dtype.kind == "f":
        nominal_high = 1
    elif low >= 0 and high < 2**16 and _is_integral(values):
        nominal_high = 2 ** max(8, int(high).bit_length()) - 1
    if nominal_high and (low == high or high - low >= MIN_NOMINAL_RANGE_RATIO * nominal_high):
        return 0, nominal_high
    return (low, high) if low < high else (low, low + max(1, abs(low)))


def _is_integral(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or np.array_equal(values, np.rint(values))


def _compute_inlier_range(values: np.ndarray) -> tuple[float, float]:
    sample = values
    if len(values) > _PERCENTILE_SAMPLE_COUNT:  # A fixed stride could select a single channel.
        sample = values[np.random.default_rng(0).integers(0, len(values), _PERCENTILE_SAMPLE_COUNT)]
    lower, upper = np.percentile(sample, OUTLIER_PERCENTILES, method="nearest")
    margin = OUTLIER_DISTANCE * (np.float64(upper) - np.float64(lower)) or np.inf
    is_inlier = (values >= np.float64(lower) - margin) & (values <= np.float64(upper) + margin)
    return (
        float(values.min(where=is_inlier, initial=lower)),
        float(values.max(where=is_inlier, initial=upper)),
    )


def scale_alpha_to_uint8(alpha: np.ndarray) -> np.ndarray:
    """Map an (H, W) alpha channel to uint8. Its range is nominal and never stretched."""
    if alpha.dtype == np.uint8:
        return alpha
    maximum = np.nanmax(alpha)
    opaque = 1 if maximum <= 1 else 2 ** max(8, int(maximum).bit_length()) - 1
    return np.rint(np.nan_to_num(alpha * np.float32(255 / opaque)).clip(0, 255)).astype(np.uint8)
