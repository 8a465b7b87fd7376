"""Matching of classes across support masks, by name, color or pixel value."""

from functools import partial

import numpy as np

from wsod_fss.annotations.label_values import IGNORE_INDEX, MAX_CLASSES
from wsod_fss.annotations.masks.parsed_mask import MaskClass, ParsedMask
from wsod_fss.annotations.readers.structures import DEFAULT_CLASS_NAME
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import get_name_key

# The largest channel difference that JPEG compression causes between two masks of one color.
_COLOR_TOLERANCE = 8


def get_display_name(mask_class: MaskClass) -> str:
    """Return the class's name, or else "class 12", "#ff0000" or "object"."""
    if mask_class.name:
        return mask_class.name
    if mask_class.value is not None:
        return f"class {mask_class.value}"
    return "#" + bytes(mask_class.color).hex() if mask_class.color else DEFAULT_CLASS_NAME


def merge_classes(masks: list[ParsedMask]) -> tuple[list[str], list[list[int]]]:
    """Return the shared class names, and the 1-based shared index of each mask's classes."""
    label_maps = [mask for mask in masks if not _is_unnamed_binary(mask)]
    named_classes: dict[str, MaskClass] = {}
    for mask_class in (c for mask in label_maps for c in mask.classes if c.name):
        named_classes.setdefault(_get_class_key(mask_class), mask_class)
    classes, named_count = list(named_classes.values()), len(named_classes)
    for mask in label_maps:
        matches = _match_classes(mask.classes, classes)
        classes += [c for c, match in zip(mask.classes, matches, strict=True) if match is None]
    classes[named_count:] = sorted(
        classes[named_count:], key=lambda c: (c.value or 0, c.color or ())
    )

    label_values = []
    for mask in masks:
        matches = _match_classes(mask.classes, classes)
        if _is_unnamed_binary(mask):
            matches = [_assign_binary_mask(mask.classes[0], matches[0], classes, named_count)]
        label_values.append([index + 1 for index in matches if index is not None])
    if len(classes) > MAX_CLASSES:
        raise InputError(f"The supports have {len(classes)} classes. Keep at most {MAX_CLASSES}.")
    if (named_count, len(classes)) == (0, 1):
        return [DEFAULT_CLASS_NAME], label_values
    return list(map(get_display_name, classes)), label_values


def _get_class_key(mask_class: MaskClass) -> str:
    return get_name_key(get_display_name(mask_class))


def _is_unnamed_binary(mask: ParsedMask) -> bool:
    return mask.is_binary and not mask.classes[0].name


def _assign_binary_mask(
    foreground: MaskClass, match: int | None, classes: list[MaskClass], named_count: int
) -> int:
    """Return the class index of an unnamed binary mask, appending to `classes` if it is new."""
    if match is not None and match >= named_count:
        return match
    label_map_indices = [i for i in range(named_count, len(classes)) if classes[i] != MaskClass()]
    is_white = foreground.color is None or min(foreground.color) >= 255 - _COLOR_TOLERANCE
    if label_map_indices and not (is_white and foreground.value in (None, 1, IGNORE_INDEX)):
        # Among label maps, a specific value or color identifies a class.
        if match is None:
            classes.append(foreground)
        return len(classes) - 1 if match is None else match
    if len(label_map_indices) == 1:
        return label_map_indices[0]
    keys = list(map(_get_class_key, classes))
    if DEFAULT_CLASS_NAME not in keys:
        classes.append(MaskClass())
    return [*keys, DEFAULT_CLASS_NAME].index(DEFAULT_CLASS_NAME)


def _match_classes(mask_classes: list[MaskClass], classes: list[MaskClass]) -> list[int | None]:
    """Match one mask's classes one-to-one to indices of `classes`, strongest criterion first."""

    def has_same_name(a: MaskClass, b: MaskClass) -> bool:
        return bool(a.name and b.name and get_name_key(a.name) == get_name_key(b.name))

    def has_same_color(a: MaskClass, b: MaskClass, tolerance: int = 0) -> bool:
        return bool(a.color and b.color and abs(np.subtract(a.color, b.color)).max() <= tolerance)

    def has_same_value(a: MaskClass, b: MaskClass) -> bool:
        return a.value is not None and a.value == b.value

    matches: list[int | None] = [None] * len(mask_classes)
    has_similar_color = partial(has_same_color, tolerance=_COLOR_TOLERANCE)
    for is_match in (has_same_name, has_same_color, has_similar_color, has_same_value):
        for index, mask_class in enumerate(mask_classes):
            if matches[index] is None:
                candidates = (i for i, other in enumerate(classes) if is_match(mask_class, other))
                matches[index] = next((i for i in candidates if i not in matches), None)
    return matches
