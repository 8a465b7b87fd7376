"""Support masks given as shapes: a box or an annotation file."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np

from wsod_fss.annotations.label_values import IGNORE_INDEX, MAX_CLASSES
from wsod_fss.annotations.masks.parsed_mask import (
    SIZE_TOLERANCE,
    MaskClass,
    ParsedMask,
    SupportImage,
)
from wsod_fss.annotations.readers import AnnotationSet, ImageAnnotation, ObjectAnnotation
from wsod_fss.annotations.readers.geometry import Box, MaskPatch, Shape, Size, rasterize_box
from wsod_fss.annotations.readers.structures import BACKGROUND_LABELS, IGNORE_LABEL
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import get_name_key

_RESERVED_VALUES = {IGNORE_LABEL: IGNORE_INDEX} | dict.fromkeys(
    [*BACKGROUND_LABELS, "background"], 0
)
# A typed box may extend past the border by this ratio of the image's long side.
_BOX_OVERFLOW_RATIO = 0.05


def parse_box_argument(mask: Any) -> Box | None:
    """Parse four numbers, as a sequence or a string. Return None if `mask` is a path or image."""
    values = mask.tolist() if isinstance(mask, np.ndarray) and mask.ndim == 1 else mask
    if isinstance(mask, str | os.PathLike):
        text = str(mask).strip("()[] ")
        if not re.fullmatch(r"[-\d.]+([,; ]+[-\d.]+)+", text) or Path(mask).exists():
            return None
        values = [
            float(field) if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", field) else field
            for field in re.split(r"[,; ]+", text)
        ]
    if not isinstance(values, tuple | list):
        return None
    if len(values) != 4 or not all(isinstance(value, Real) for value in values):
        raise InputError(f"{str(mask)[:60]}: not a box. Pass four numbers, x1,y1,x2,y2.")
    x1, y1, x2, y2 = map(float, values)
    return x1, y1, x2, y2


def create_box_mask(box: Box, image: SupportImage) -> ParsedMask:
    """Validate and fill an xyxy box in pixels of the upright image."""
    x1, y1, x2, y2 = box
    height, width = image.size
    location = f"{image.path or 'the support image'}, box {x1:g},{y1:g},{x2:g},{y2:g}"
    remedy = "Pass x1,y1,x2,y2 in pixels of the upright image."
    if not (x1 < x2 and y1 < y2):
        raise InputError(f"{location}: expected x1 < x2 and y1 < y2. {remedy}")
    if max(box) <= 1:
        raise InputError(f"{location}: the coordinates appear to be normalized. {remedy}")
    tolerance = _BOX_OVERFLOW_RATIO * max(height, width)
    if min(x1, y1) < -tolerance or x2 > width + tolerance or y2 > height + tolerance:
        raise InputError(f"{location}: outside the image of {width} x {height} px. {remedy}")
    labels = np.zeros(image.size, np.uint8)
    labels[rasterize_box(box, image.size).slices] = 1
    return ParsedMask(labels, [MaskClass(is_box=True)])


def rasterize_annotations(
    annotations: AnnotationSet, path: Path, image: SupportImage, class_name: str | None
) -> ParsedMask:
    """Rasterize the shapes of `image` in the annotations that were read from `path`.

    `class_name` is the name that the user passed with the mask, if any.
    """
    entry = _find_image_entry(annotations, path, image)
    class_key = get_name_key(class_name or "")
    absent_keys = set(map(get_name_key, annotations.classes))
    absent_keys -= {get_name_key(instance.name) for instance in entry.shapes}
    if class_key in absent_keys:
        raise InputError(
            f'{entry.location}: no "{class_name}" shape in {entry.file_name}. Choose another image.'
        )
    if not entry.objects:
        raise InputError(
            f"{entry.location}: the mask is empty, as {entry.file_name} has no object shapes. "
            "Add a polygon, mask or box."
        )
    size = _select_coordinate_size(entry, image)
    mask = _rasterize_shapes(entry.shapes, size, class_key, entry.location)
    return ParsedMask(image.align_mask(mask.labels, entry.location), mask.classes)


def _find_image_entry(
    annotations: AnnotationSet, path: Path, image: SupportImage
) -> ImageAnnotation:
    """Return the entry whose name shares the most trailing components with the image path."""
    entries = annotations.images
    is_per_image_file = annotations.format_name not in ("COCO", "CVAT") and not path.is_dir()
    if len(entries) == 1 and (is_per_image_file or image.path is None):
        return entries[0]
    if image.path is None:
        raise InputError(f"{path}: lists {len(entries)} images. Pass the image as a path.")
    image_path = Path(image.path).absolute()
    names = get_name_key(image_path.name), get_name_key(image_path.stem)
    directories = [get_name_key(part) for part in reversed(image_path.parent.parts)]

    def score_name(name: str) -> tuple[int, ...]:
        """Return (is exact, matching directory count), or () if the file name differs."""
        for is_exact, spelling in ((True, name), (False, unquote(name))):
            file_name, *parents = get_name_key(spelling).replace("\\", "/").split("/")[::-1]
            if not is_exact:  # Label Studio prefixes an upload with 8 hexadecimal digits.
                file_name = re.sub(r"^[0-9a-f]{8}-", "", file_name)
            if file_name in names:
                is_equal = [a == b for a, b in zip(directories, parents, strict=False)]
                return is_exact, [*is_equal, False].index(False)
        return ()

    scores = [
        max(
            (*score, -rank) if (score := score_name(name)) else ()
            for rank, name in enumerate(entry.name_candidates)
        )
        for entry in entries
    ]
    best_score = max(scores, default=())
    if not best_score or scores.count(best_score) > 1:
        raise InputError(
            f"{path}: {scores.count(best_score) if best_score else 'no'} entries have the image "
            f'name "{PurePath(image.path).name}". Pass the image under the path listed there.'
        )
    return entries[scores.index(best_score)]


def _select_coordinate_size(entry: ImageAnnotation, image: SupportImage) -> Size:
    """Return the (H, W) of the coordinate system of the shapes: upright or stored.

    Some tools declare the stored size of an EXIF-rotated image but display it upright, so the
    declared size is transposed if only the transposed size contains the shapes.
    """
    size = entry.size or image.size
    image.match_size(size, entry.location)
    shapes = [instance.parse_shape(size) for instance in entry.shapes]
    if mask_size := next((shape.mask_size for shape in shapes if shape.mask_size), None):
        image.match_size(mask_size, entry.location)
        return mask_size
    extent = np.max([shape.box[:1:-1] for shape in shapes], axis=0) - SIZE_TOLERANCE
    if image.is_transposed and (extent > size).any() and (extent <= size[::-1]).all():
        return size[::-1]
    return size


def _rasterize_shapes(
    instances: Sequence[ObjectAnnotation], size: Size, selected_key: str, location: str
) -> ParsedMask:
    shapes = [(instance, instance.parse_shape(size)) for instance in instances]
    area_keys = {get_name_key(instance.name) for instance, shape in shapes if shape.has_area}
    for instance in instances:
        key = get_name_key(instance.name)
        is_required = key == selected_key or selected_key not in area_keys
        if key not in area_keys and key not in _RESERVED_VALUES and is_required:
            raise InputError(
                f'{instance.location}: "{instance.name}" has only keypoints or lines, with no '
                "area. Annotate it with a polygon or box, or remove it."
            )
    shapes = [(instance, shape) for instance, shape in shapes if shape.has_area]
    classes, values = _assign_label_values(shapes)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{location}: {len(classes)} classes. Keep at most {MAX_CLASSES}.")

    layers = []
    for (instance, shape), value in zip(shapes, values, strict=True):
        patch, has_mask = instance.rasterize_patch(size), shape.rasterize is not None
        # Back to front: crowds, boxes, then masks by z-order; among equals, the largest first.
        depth = not instance.is_crowd, has_mask, has_mask * instance.z_order, -patch.pixels.sum()
        layers.append((depth, value, patch))
    layers.sort(key=lambda layer: layer[0])
    keys = [get_name_key(mask_class.name or "") for mask_class in classes]
    selected_value = keys.index(selected_key) + 1 if selected_key in keys else None
    labels = _compose_layers([layer[1:] for layer in layers], size, selected_value)
    drawn_values = {value for _, value, patch in layers if patch.pixels.any()}
    pixel_counts = np.bincount(labels.ravel(), minlength=256)
    for value, mask_class in enumerate(classes, 1):
        if value in drawn_values and not pixel_counts[value] and selected_value is None:
            raise InputError(
                f'{location}: other shapes cover all of "{mask_class.name}", and a pixel can have '
                "only one class. Remove one of the shapes, or select a class by name."
            )
    return ParsedMask(labels, classes)


def _compose_layers(
    layers: Sequence[tuple[int, MaskPatch]], size: Size, selected_value: int | None
) -> np.ndarray:
    """Draw (label value, mask) pairs back to front into an (H, W) uint8 label map."""
    labels = np.zeros(size, np.uint8)
    for value, (slices, pixels) in layers:
        labels[slices][pixels] = value
    # A shape that other classes cover completely is nested in them, so it moves to the front.
    for value, (slices, pixels) in sorted(layers, key=lambda layer: layer[0] == selected_value):
        is_visible = np.isin(labels[slices][pixels], (0, value, IGNORE_INDEX)).any()
        if 0 < value < IGNORE_INDEX and not is_visible:
            labels[slices][pixels] = value
    return labels


def _assign_label_values(
    shapes: Sequence[tuple[ObjectAnnotation, Shape]],
) -> tuple[list[MaskClass], list[int]]:
    """Return the classes in order of first use, and each shape's value in the label map.

    Only the most precise shapes of a class are foreground: masks of single objects, then boxes of
    single objects, then crowds. The others are ignored.
    """
    keys = [get_name_key(instance.name) for instance, _ in shapes]
    precisions = [
        (not instance.is_crowd, shape.rasterize is not None) for instance, shape in shapes
    ]
    best_precisions = {
        key: precision for precision, key in sorted(zip(precisions, keys, strict=True))
    }
    class_values = dict(_RESERVED_VALUES)
    classes: list[MaskClass] = []
    values = []
    for (instance, _), key, precision in zip(shapes, keys, precisions, strict=True):
        if key not in class_values:
            classes.append(MaskClass(instance.name, is_box=not best_precisions[key][1]))
            class_values[key] = len(classes)
        is_ignored = key not in _RESERVED_VALUES and precision < best_precisions[key]
        values.append(IGNORE_INDEX if is_ignored else class_values[key])
    return classes, values
