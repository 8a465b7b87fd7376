"""LabelMe JSON: one file of shapes and image-level flags for each image."""

import base64
import io
import math
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, matches_checksum
from wsod_fss.annotations.readers.geometry import (
    Box,
    MaskPatch,
    Shape,
    Size,
    clip_box,
    compute_bounding_box,
    create_bitmap_shape,
    parse_points,
)
from wsod_fss.annotations.readers.structures import (
    DEFAULT_CLASS_NAME,
    IGNORE_LABEL,
    AnnotationSet,
    ImageAnnotation,
    ObjectAnnotation,
    is_reserved_label,
    parse_declared_size,
)
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import get_name_key, normalize_name

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def parse_labelme(content: dict[str, Any], path: Path) -> AnnotationSet:
    """Convert the parsed content of a LabelMe file. Later shapes are in front of earlier ones."""
    entries, flags = content["shapes"] or [], content.get("flags") or {}
    if not isinstance(entries, list):
        raise InputError(f'{path}: "shapes" is not a list. Save the file again in LabelMe.')
    if not isinstance(flags, dict) or not all(value in (True, False) for value in flags.values()):
        raise InputError(f'{path}: "flags" must map each name to true or false. Correct it.')
    if flags.get(IGNORE_LABEL) and not entries:
        return AnnotationSet("LabelMe", [], [])
    flags = {
        normalize_name(key): value for key, value in flags.items() if not is_reserved_label(key)
    }
    shapes = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or "label" not in entry:
            raise InputError(f'{path}, shape {number}: no "label". Add one or remove the shape.')
        label = "" if entry["label"] is None else normalize_name(str(entry["label"]))
        name, position = label or DEFAULT_CLASS_NAME, f"shape {number}"
        shapes.append(ObjectAnnotation(name, path, position, entry, _parse_shape, z_order=number))
    image = ImageAnnotation(
        file_name=PureWindowsPath(str(content.get("imagePath") or path.stem)).as_posix(),
        location=str(path),
        size=parse_declared_size(content.get("imageHeight"), content.get("imageWidth")),
        shapes=shapes,
        tags=[name for name, value in flags.items() if value],
        absent_tags=[name for name, value in flags.items() if not value],
        is_model_labeled=matches_checksum(
            content.get(CHECKSUM_KEY),
            ((shape.name, shape.raw_geometry.get("points")) for shape in shapes),
        ),
    )
    return AnnotationSet("LabelMe", list(flags), [image])


def _parse_shape(entry: dict[str, Any], size: Size) -> Shape:
    kind = get_name_key(str(entry.get("shape_type") or "polygon"))
    points = parse_points(entry["points"])
    box = compute_bounding_box(points)
    if kind == "rectangle":
        return Shape(box)
    if kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(entry["mask"]))) as bitmap:
            return create_bitmap_shape(np.array(bitmap.convert("L")) > 0, int(box[0]), int(box[1]))
    if kind == "circle":
        (x, y), boundary_point = points.tolist()
        radius = math.dist((x, y), boundary_point)
        box = x - radius, y - radius, x + radius, y + radius
        return Shape(box, partial(_rasterize, "ellipse", np.reshape(box, (2, 2)), box))
    if kind in _POLYGON_TYPES and len(points) >= 3:
        return Shape(box, partial(_rasterize, "polygon", points, box))
    if kind not in _POLYGON_TYPES + _TYPES_WITHOUT_AREA:
        raise ValueError(f'unknown shape_type "{kind}"')
    return Shape(box, has_area=False)


def _rasterize(draw_method: str, points: np.ndarray, box: Box, size: Size) -> MaskPatch:
    """Draw with Pillow as LabelMe does, which includes the boundary pixels."""
    x1, y1, x2, y2 = map(math.floor, box)
    slices, patch_size = clip_box((x1, y1, x2 + 2, y2 + 2), size)
    image = Image.new("L", patch_size[::-1])
    coordinates = (points - (slices[1].start, slices[0].start)).ravel().tolist()
    getattr(ImageDraw.Draw(image), draw_method)(coordinates, fill=1)
    return MaskPatch(slices, np.array(image, bool).reshape(patch_size))
