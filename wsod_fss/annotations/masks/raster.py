"""Support masks given as images or arrays: binary, soft, alpha, label, color and instance maps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.masks.colors import (
    MAX_COLOR_COUNT,
    NOISE_THRESHOLD,
    find_artifact_colors,
    find_outlier_pixels,
    find_unique_colors,
    is_image_copy,
    is_instance_map,
    pack_colors,
    quantize_colors,
)
from wsod_fss.annotations.masks.parsed_mask import Color, MaskClass, ParsedMask, SupportImage
from wsod_fss.annotations.voc import get_voc_palette
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import ImageLike, apply_exif_orientation, describe_source, open_image

_VOC_IGNORE_COLOR = (224, 224, 192)


class _NaturalImageError(InputError):
    """The file has the color distribution of a natural image."""

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location}: appears to be a natural image, not a mask. Pass the image first, then "
            "a mask of uniform colors on black, or with a transparent background."
        )


class _LabelColors(NamedTuple):
    """The (n, C) colors of a mask, its (H, W) indices into them, and (n,) artifact flags."""

    colors: np.ndarray
    index_map: np.ndarray
    is_artifact: np.ndarray
    is_quantized: bool = False


def read_raster_mask(source: ImageLike, image: SupportImage) -> ParsedMask:
    """Parse a mask image or array, and align it with `image`."""
    location = describe_source(source, "mask")
    if isinstance(source, np.ndarray):
        return _parse_array(source, image, location, is_lossy=False)
    with open_image(source) as stored_mask:
        is_lossy = stored_mask.format in ("JPEG", "MPO")
        mask = apply_exif_orientation(stored_mask)
        palette = _get_rgba_palette(mask) if mask.mode == "P" else None
        if palette is None and not mask.mode.startswith(("I", "F")):
            mask = mask.convert("RGBA" if mask.has_transparency_data else "RGB")
        pixels = np.array(mask)
    if palette is None:
        return _parse_array(pixels, image, location, is_lossy)
    return _parse_palette_mask(image.align_mask(pixels, location), palette, image, location)


def _get_rgba_palette(mask: Image.Image) -> np.ndarray:
    """Return the (256, 4) RGBA color of each index."""
    index_row = mask.crop((0, 0, 256, 1))
    index_row.putdata(range(256))
    return np.array(index_row.convert("RGBA"))[0]


def _parse_palette_mask(
    indices: np.ndarray, palette: np.ndarray, image: SupportImage, location: str
) -> ParsedMask:
    values = np.flatnonzero(np.bincount(indices.ravel()))
    colors = [tuple(color) for color in palette[values, :3].tolist()]
    if np.array_equal(palette[values, :3], get_voc_palette()[values]):
        classes = [MaskClass(None, *pair) for pair in zip(values.tolist(), colors, strict=True)]
        lookup_table = np.zeros(256, np.uint8)
        lookup_table[values] = np.arange(len(values))
        return _build_mask(lookup_table[indices], classes, values == 0, values == IGNORE_INDEX)
    if len(values) > MAX_COLOR_COUNT and is_instance_map(indices):
        return _parse_grayscale(indices, location, is_lossy=False)
    if len(np.unique(palette[values], axis=0)) < len(values) <= MAX_COLOR_COUNT:
        # Duplicate colors mean that the palette was never set.
        return _parse_grayscale(indices, location, is_lossy=False)
    # PNG optimizers reorder a palette, so its colors are more reliable than its indices.
    is_label_map = len(values) <= MAX_COLOR_COUNT
    color_values = dict(zip(colors, values.tolist(), strict=True)) if is_label_map else {}
    return _parse_channels(palette[indices], image, location, False, color_values)


def _parse_array(
    pixels: np.ndarray, image: SupportImage, location: str, is_lossy: bool
) -> ParsedMask:
    if pixels.ndim == 3 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or pixels.dtype.kind not in "biuf":
        raise InputError(
            f"{location}: {pixels.dtype} of shape {pixels.shape} is not a mask. "
            "Pass H x W labels, H x W x 3 colors, or a box of four numbers."
        )
    image.match_size(pixels.shape[:2], location)
    if pixels.shape[2] == 1:
        levels, level_values = _convert_to_uint8(pixels[..., 0], location)
        return _parse_grayscale(
            image.align_mask(levels, location), location, is_lossy, level_values
        )
    if pixels.dtype != np.uint8:
        maximum = _get_valid_maximum(pixels, location)
        is_normalized = pixels.dtype.kind in "bf" and maximum <= 1
        scale = 255 if is_normalized else 255 / max(maximum, 255)
        pixels = np.rint(pixels * np.float32(scale)).astype(np.uint8)
    return _parse_channels(image.align_mask(pixels, location), image, location, is_lossy, {})


def _get_valid_maximum(pixels: np.ndarray, location: str) -> float:
    minimum, maximum = float(pixels.min()), float(pixels.max())
    if not (minimum >= 0 and np.isfinite(maximum)):
        raise InputError(
            f"{location}: values from {minimum:g} to {maximum:g} are neither labels nor "
            "probabilities. Use 0 for background, positive labels, and 255 for ignored pixels."
        )
    return maximum


def _convert_to_uint8(channel: np.ndarray, location: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (H, W) uint8 levels, and the label value of each level if labels exceed 255."""
    maximum, is_float = _get_valid_maximum(channel, location), channel.dtype.kind == "f"
    if is_float and maximum <= 1:
        is_soft = (channel[channel > 0] < maximum).any()
        return (channel >= 0.5 if is_soft else channel > 0).astype(np.uint8), None
    if maximum <= 255:
        return (np.rint(channel) if is_float else channel).astype(np.uint8), None
    values = np.union1d(channel, [0])
    if len(values) <= MAX_COLOR_COUNT:
        ranks = np.searchsorted(values, channel).astype(np.uint8)
        if not find_artifact_colors(ranks[..., None], ranks)[0][1:].any() or is_instance_map(ranks):
            return ranks, np.where(values == 65535, IGNORE_INDEX, values).astype(np.int64)
    elif is_instance_map(channel):
        return (channel > 0).astype(np.uint8), None
    return np.rint(channel * np.float32(255 / maximum)).astype(np.uint8), None


def _parse_channels(
    pixels: np.ndarray,
    image: SupportImage,
    location: str,
    is_lossy: bool,
    color_values: dict[Color, int],
) -> ParsedMask:
    """Parse an (H, W, C) uint8 mask in LA, RGB or RGBA."""
    if pixels.shape[2] == 2:
        pixels = pixels[..., [0, 0, 0, 1]]
    rgb, alpha = np.ascontiguousarray(pixels[..., :3]), pixels[..., 3:]
    if not alpha.size or alpha.min() > alpha.max() // 2:
        if is_image_copy(rgb, image.pixels):
            raise _NaturalImageError(location)
        return _parse_rgb(rgb, location, is_lossy, color_values)

    is_opaque = alpha[..., 0] > alpha.max() // 2
    alpha_mask = ParsedMask(is_opaque.astype(np.uint8), [MaskClass()])
    colors = rgb[is_opaque].astype(np.int16)
    if not len(colors) or np.abs(colors - image.pixels[is_opaque]).mean() < 12:
        return alpha_mask
    # Black on a transparent layer is foreground, but opaque values 0 and 1 form a label map.
    color_range = np.ptp(colors, axis=0).max()
    if not color_range or colors.max() > NOISE_THRESHOLD > color_range:
        color = tuple(colors[len(colors) // 2].tolist())
        return replace(alpha_mask, classes=[MaskClass(color=color)])
    try:
        return _parse_rgb(rgb * is_opaque[..., None], location, is_lossy, color_values)
    except _NaturalImageError:
        return alpha_mask


def _parse_grayscale(
    levels: np.ndarray, location: str, is_lossy: bool, level_values: np.ndarray | None = None
) -> ParsedMask:
    pixels = np.ascontiguousarray(levels[..., None])
    if (label_colors := _find_label_colors(pixels, location, is_lossy)) is None:
        labels = (levels > 0).astype(np.uint8)
        if levels.max() == IGNORE_INDEX and not (levels == IGNORE_INDEX - 1).any():
            labels[levels == IGNORE_INDEX] = IGNORE_INDEX
        return ParsedMask(labels, [MaskClass()])
    colors, index_map, is_artifact, is_quantized = label_colors
    values = colors[:, 0].astype(np.int64) if level_values is None else level_values[colors[:, 0]]
    if is_quantized:
        if len(values) == 1 and 0 < levels.max() <= NOISE_THRESHOLD:
            raise InputError(
                f"{location}: its labels, up to {levels.max()}, are indistinguishable from "
                "compression noise. Save the mask as PNG."
            )
        if len(values) <= 2:
            has_foreground = len(values) == 2 or values[0] > NOISE_THRESHOLD
            foreground = (index_map == len(values) - 1) & has_foreground
            return ParsedMask(foreground.astype(np.uint8), [MaskClass()])
        values[values <= NOISE_THRESHOLD] = 0
        values[values >= 255 - NOISE_THRESHOLD // 4] = IGNORE_INDEX
    label_values = values[~is_artifact]
    if len(label_values) == 2 and label_values[0] != 0 and label_values[1] == IGNORE_INDEX:
        raise InputError(
            f"{location}: has only the values {label_values[0]} and 255, so either could be the "
            "foreground. Use 0 for background."
        )
    is_ignored = (values == IGNORE_INDEX) & ~np.isin(label_values, (0, IGNORE_INDEX)).all()
    classes = [MaskClass(value=value) for value in values.tolist()]
    return _build_mask(index_map, classes, values == 0, is_ignored, is_artifact)


def _parse_rgb(
    pixels: np.ndarray, location: str, is_lossy: bool, color_values: dict[Color, int]
) -> ParsedMask:
    red, green, blue = np.moveaxis(pixels, -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return _parse_grayscale(red, location, is_lossy)
    if (label_colors := _find_label_colors(pixels, location, is_lossy)) is None:
        return ParsedMask(np.asarray(pixels.any(axis=2), np.uint8), [MaskClass()])
    colors, index_map, is_artifact, is_quantized = label_colors
    tolerance = NOISE_THRESHOLD // 2 if is_quantized else 0
    classes = [MaskClass(value=color_values.get(c), color=c) for c in map(tuple, colors.tolist())]
    values = np.array([-1 if c.value is None else c.value for c in classes])

    border = np.concatenate([index_map[0], index_map[-1], index_map[:, 0], index_map[:, -1]])
    background_rules = (
        colors.max(axis=1) <= 2 * tolerance,
        values == 0,
        colors.min(axis=1) >= 255 - 2 * tolerance,
        np.arange(len(colors)) == np.bincount(border).argmax(),
    )
    is_background = next(matches for matches in background_rules if matches.any())
    is_ignored = np.abs(colors - np.array(_VOC_IGNORE_COLOR)).max(axis=1) <= tolerance
    is_ignored = (is_ignored | (values == IGNORE_INDEX)) & (len(colors) > 2)
    mask = _build_mask(index_map, classes, is_background, is_ignored, is_artifact)
    if is_quantized:
        mask.labels[find_outlier_pixels(pixels, colors, index_map)] = IGNORE_INDEX
    return mask


def _find_label_colors(pixels: np.ndarray, location: str, is_lossy: bool) -> _LabelColors | None:
    """Return the label colors, or None for an instance map with over MAX_COLOR_COUNT ids."""
    unique_colors = None if is_lossy else find_unique_colors(pixels)
    if unique_colors:
        colors, index_map = unique_colors
        exact_colors = _LabelColors(colors, index_map, np.zeros(len(colors), bool))
        if len(colors) <= 2:
            return exact_colors
        is_blend, is_speckle = find_artifact_colors(pixels, index_map)
        if is_blend.any() and is_instance_map(index_map):
            return exact_colors
        # Labels such as 1, 2 and 3 differ by less than the noise, so they are never quantized.
        is_low_value = (colors <= NOISE_THRESHOLD) | (colors == IGNORE_INDEX)
        has_few_artifacts = 3 * (is_blend | is_speckle).sum() < len(colors) - 1
        if has_few_artifacts or (pixels.shape[2] == 1 and is_low_value.all()):
            return _LabelColors(colors, index_map, is_blend | (is_speckle & is_blend.any()))
    elif not is_lossy and is_instance_map(pack_colors(pixels)):
        return None
    if not (quantized := quantize_colors(pixels)):
        raise _NaturalImageError(location)
    return _LabelColors(*quantized, np.zeros(len(quantized[0]), bool), is_quantized=True)


def _build_mask(
    index_map: np.ndarray,
    classes: list[MaskClass],
    is_background: np.ndarray,
    is_ignored: np.ndarray,
    is_artifact: np.ndarray | np.bool_ = np.False_,
) -> ParsedMask:
    """Convert an index map to labels. Each flag array has one entry for each of `classes`."""
    is_class = ~is_background & ~is_ignored & ~is_artifact
    lookup_table = np.where(is_class, np.cumsum(is_class), np.where(is_background, 0, IGNORE_INDEX))
    return ParsedMask(
        lookup_table.astype(np.uint8)[index_map],
        [classes[index] for index in np.flatnonzero(is_class)],
        bool(is_ignored.any()),
    )
