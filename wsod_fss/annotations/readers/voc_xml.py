"""PASCAL VOC XML: one file of boxes for each image."""

import math
from pathlib import Path
from typing import Any

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, matches_checksum
from wsod_fss.annotations.readers.geometry import Shape, Size
from wsod_fss.annotations.readers.structures import (
    AnnotationSet,
    ImageAnnotation,
    ObjectAnnotation,
    parse_declared_size,
)
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import normalize_name

_FLAG_VALUES = {
    "": False,
    "0": False,
    "false": False,
    "unspecified": False,
    "1": True,
    "true": True,
}
_BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")


def parse_voc(root: Any, path: Path) -> AnnotationSet:
    """Convert the root element of a VOC file. The parts of an object are skipped."""
    if root.tag != "annotation":
        raise InputError(f"{path}: the root element is <{root.tag}>. Pass VOC's <annotation> XML.")
    image = ImageAnnotation(
        file_name=root.findtext("filename", "").strip() or path.stem,
        location=str(path),
        size=parse_declared_size(root.findtext("size/height"), root.findtext("size/width")),
        shapes=[
            _parse_object(element, path, f"object {number}")
            for number, element in enumerate(root.iterfind("object"), 1)
        ],
    )
    image.is_model_labeled = matches_checksum(
        root.findtext(CHECKSUM_KEY, "").strip(),
        ((shape.name, shape.raw_geometry) for shape in image.shapes),
    )
    return AnnotationSet("VOC", [], [image])


def _parse_object(element: Any, path: Path, position: str) -> ObjectAnnotation:
    name = normalize_name(element.findtext("name", ""))
    if not name:
        raise InputError(f"{path}, {position}: no <name>. Add one or remove the object.")
    flag = element.findtext("difficult", "").strip()
    if flag.lower() not in _FLAG_VALUES:
        raise InputError(f'{path}, {position}: <difficult> is "{flag}". Use 0 or 1.')
    texts = {child.tag: child.text for child in element.iterfind("bndbox[1]/*")}
    coordinates = [texts.get(field) or "" for field in _BOX_FIELDS]
    return ObjectAnnotation(
        name, path, position, coordinates, _parse_box, is_difficult=_FLAG_VALUES[flag.lower()]
    )


def _parse_box(coordinates: list[str], size: Size) -> Shape:
    try:
        x1, y1, x2, y2 = map(float, coordinates)
    except ValueError:
        x1 = y1 = x2 = y2 = math.nan
    if not (x1 <= x2 and y1 <= y2 and math.isfinite(x1 + y1 + x2 + y2)):
        raise ValueError(
            f"<bndbox> {coordinates} is not four numbers with xmin <= xmax and ymin <= ymax"
        )
    # VOC's coordinates are 1-based and inclusive.
    return Shape((x1 - 1, y1 - 1, x2, y2))
