"""CVAT for images 1.1: tags, boxes, polygons, masks and ellipses."""

from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.annotations.readers.geometry import (
    Shape,
    Size,
    compute_bounding_box,
    compute_ellipse_points,
    create_bitmap_shape,
    create_polygon_shape,
    parse_points,
    rotate_points,
)
from wsod_fss.annotations.readers.structures import (
    DEFAULT_CLASS_NAME,
    AnnotationSet,
    ImageAnnotation,
    ObjectAnnotation,
    parse_declared_size,
)
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import normalize_name


def parse_cvat(root: Any, path: Path) -> AnnotationSet:
    """Convert the root element of a CVAT file."""
    if root.find("track") is not None:
        raise InputError(f'{path}: contains video tracks. Export it as "CVAT for images 1.1".')
    classes = [
        normalize_name(label.findtext("name", ""))
        for label in root.iterfind("meta/*/labels/label")
        if not label.findtext("parent")  # The keypoints of a skeleton are not classes.
    ]
    return AnnotationSet("CVAT", classes, [_parse_image(e, path) for e in root.iterfind("image")])


def _parse_image(element: Any, path: Path) -> ImageAnnotation:
    location = f"{path}, line {element.sourceline}"
    if not element.get("name"):
        raise InputError(f'{location}: <image> has no "name" attribute. Add the file name.')
    tags, shapes = [], []
    for child in element.iterfind("*[@label]"):
        name = normalize_name(child.get("label")) or DEFAULT_CLASS_NAME
        if child.tag == "tag":
            tags.append(name)
            continue
        fields = dict(child.attrib, element=child.tag)
        if child.tag == "skeleton":
            keypoints = [point for point in child.iterfind("points") if point.get("outside") != "1"]
            fields["points"] = ";".join(point.get("points", "") for point in keypoints)
        z_text = child.get("z_order", "").strip()
        z_order = int(z_text) if z_text.removeprefix("-").isdecimal() else 0
        position = f"line {child.sourceline}"
        shapes.append(ObjectAnnotation(name, path, position, fields, _parse_shape, z_order=z_order))
    size = parse_declared_size(element.get("height"), element.get("width"))
    return ImageAnnotation(element.get("name"), location, size, shapes, tags)


def _parse_shape(fields: dict[str, str], size: Size) -> Shape:
    kind, rotation = fields["element"], float(fields.get("rotation") or 0)
    if kind == "mask":
        return _parse_mask(fields, size)
    if kind == "ellipse":
        center, radii = parse_points([fields[key] for key in ("cx", "cy", "rx", "ry")])
        return create_polygon_shape(
            [rotate_points(compute_ellipse_points(center, radii), rotation)]
        )
    if kind == "box":
        corners = parse_points([fields[key] for key in ("xtl", "ytl", "xbr", "ybr")])
        x1, y1, x2, y2 = box = compute_bounding_box(corners)
        if not rotation % 180:
            return Shape(box)
        corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
        return create_polygon_shape([rotate_points(corners, rotation)])
    if kind == "cuboid":
        keys = [
            axis + corner + face
            for face in "12"
            for corner in ("tl", "bl", "tr", "br")
            for axis in "xy"
        ]
        return Shape(compute_bounding_box(parse_points([fields[key] for key in keys])))
    points = parse_points(fields["points"].replace(";", " ").replace(",", " ").split())
    if kind == "polygon":
        return create_polygon_shape([points])
    return Shape(compute_bounding_box(points), has_area=kind == "skeleton")


def _parse_mask(fields: dict[str, str], size: Size) -> Shape:
    """Decode row-major run lengths, which start with background and cover the mask's box."""
    left, top, width, height = (round(float(fields[k])) for k in ("left", "top", "width", "height"))
    counts = [int(count) for count in fields["rle"].split(",")]
    if max(width, height) > 2 * max(size):
        raise ValueError(f"the mask is {width} x {height} px, larger than the image")
    if sum(counts) != width * height:
        raise ValueError(f"the rle counts sum to {sum(counts)}, not {width} x {height}")
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
    return create_bitmap_shape(pixels, left, top)
