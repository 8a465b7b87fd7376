"""Reading of support images and their masks into label maps with shared class indices."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.masks.class_matching import get_display_name, merge_classes
from wsod_fss.annotations.masks.parsed_mask import MaskClass, ParsedMask, SupportImage
from wsod_fss.annotations.masks.raster import read_raster_mask
from wsod_fss.annotations.masks.shapes import (
    create_box_mask,
    parse_box_argument,
    rasterize_annotations,
)
from wsod_fss.annotations.readers import AnnotationSet, is_annotation_path, read_annotations
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list, get_name_key, normalize_name
from wsod_fss.images.decoding import (
    ImageLike,
    describe_source,
    open_image,
    read_exif_orientation,
    read_image,
)

_ALL_CLASSES_SELECTOR = "all"


@dataclass(frozen=True)
class SupportShot:
    """One support example.

    Attributes:
        image: The upright (H, W, 3) uint8 RGB image.
        labels: (H, W) uint8: 0 is background, k is `SupportSet.names[k - 1]`, 255 is ignored.
        box_labels: The values in `labels` that were annotated only with boxes, which are filled.
    """

    image: np.ndarray
    labels: np.ndarray
    box_labels: frozenset[int] = frozenset()


@dataclass(frozen=True)
class SupportSet:
    """The class names, and the shots whose labels index them from 1."""

    names: list[str]
    shots: list[SupportShot]


def read_supports(supports: Sequence[tuple]) -> SupportSet:
    """Read (image, mask) or (image, mask, name) items. docs/inputs.md lists the kinds of mask."""
    if not len(supports):
        raise InputError("No support given. Pass at least one image with its mask.")
    read_cached = functools.cache(read_annotations)  # Shots often share one large COCO file.
    images, masks = [], []
    for number, item in enumerate(supports, 1):
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise InputError(
                f"Support {number} is not an image with a mask. "
                "Pass a list of (image, mask) or (image, mask, name)."
            )
        name = normalize_name(str(item[2])) if len(item) == 3 and item[2] is not None else None
        image = _read_support_image(item[0])
        location = f"{describe_source(item[1], 'mask')}, support {number}"
        mask = _drop_empty_classes(_read_mask(item[1], image, name, read_cached), location)
        images.append(image.pixels)
        masks.append(_apply_name(mask, name, location) if name else mask)

    names, label_values = merge_classes(masks)
    shots = []
    for pixels, mask, values in zip(images, masks, label_values, strict=True):
        box_labels = {value for value, c in zip(values, mask.classes, strict=True) if c.is_box}
        shots.append(SupportShot(pixels, _remap_labels(mask.labels, values), frozenset(box_labels)))
    return SupportSet(names, shots)


def _read_support_image(source: ImageLike) -> SupportImage:
    pixels = read_image(source)
    if isinstance(source, np.ndarray):
        return SupportImage(pixels, None, 1)
    path = getattr(source, "filename", "") if isinstance(source, Image.Image) else source
    with open_image(source) as image:
        return SupportImage(pixels, str(path) or None, read_exif_orientation(image))


def _read_mask(
    mask: Any, image: SupportImage, name: str | None, read_cached: Callable[[Path], AnnotationSet]
) -> ParsedMask:
    if box := parse_box_argument(mask):
        return create_box_mask(box, image)
    if isinstance(mask, str | os.PathLike):
        path = Path(mask)
        if path.suffix.lower() == ".txt" or is_annotation_path(path):
            return rasterize_annotations(read_cached(path), path, image, name)
    return read_raster_mask(mask, image)


def _remap_labels(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Replace label k by `values[k - 1]`, keeping background and ignored pixels."""
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[1 : len(values) + 1] = values
    lookup_table[IGNORE_INDEX] = IGNORE_INDEX
    return lookup_table[labels]


def _drop_empty_classes(mask: ParsedMask, location: str) -> ParsedMask:
    is_used = np.bincount(mask.labels.ravel(), minlength=256)[1 : len(mask.classes) + 1] > 0
    if not is_used.any():
        raise InputError(
            f"{location}: the mask is empty. Mark the object with nonzero pixels, or with a "
            "shape inside the image."
        )
    if is_used.all():
        return mask
    labels = _remap_labels(mask.labels, (np.cumsum(is_used) * is_used).tolist())
    return replace(mask, labels=labels, classes=[mask.classes[i] for i in np.flatnonzero(is_used)])


def _apply_name(mask: ParsedMask, name: str, location: str) -> ParsedMask:
    """Reduce `mask` to one class.

    NAME renames the only class or selects one of several. NAME=CLASS selects and renames a class,
    and NAME=all merges all classes.
    """
    display_names = list(map(get_display_name, mask.classes))

    def select_classes(selector: str) -> list[bool]:
        keys = get_name_key(selector), get_name_key(f"class {selector}")
        return [get_name_key(display_name) in keys for display_name in display_names]

    is_selected = select_classes(name)
    new_name, _, selector = map(str.strip, name.rpartition("="))
    if new_name and not any(is_selected):
        is_merged = get_name_key(selector) == _ALL_CLASSES_SELECTOR
        is_selected = [True] * len(display_names) if is_merged else select_classes(selector)
        name = new_name if any(is_selected) else name
    if len(display_names) == 1:
        is_selected = [True]
    if not any(is_selected):
        label = new_name or name
        raise InputError(
            f'{location}: "{selector if new_name else name}" is not among the classes of the mask '
            f"({format_truncated_list(display_names)}). If these are instance ids of one class, "
            f'merge them with the name "{label}={_ALL_CLASSES_SELECTOR}". To select one, use '
            f'"{label}={display_names[0]}"; to keep all, omit the name.'
        )
    selected = [mask.classes[index] for index in np.flatnonzero(is_selected)]
    is_box = any(mask_class.is_box for mask_class in selected)
    mask_class = selected[0] if len(selected) == 1 else MaskClass(is_box=is_box)
    labels = _remap_labels(mask.labels, is_selected)
    return replace(mask, labels=labels, classes=[replace(mask_class, name=name)])
