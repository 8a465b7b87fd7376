"""COCO JSON: boxes, polygons, RLE masks and keypoints."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, matches_checksum
from wsod_fss.annotations.readers.geometry import (
    Box,
    MaskPatch,
    Shape,
    Size,
    clip_box,
    compute_bounding_box,
    create_polygon_shape,
    decode_rle,
    parse_points,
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

_REQUIRED_FIELDS = {
    "images": ("id", "file_name"),
    "categories": ("id", "name"),
    "annotations": ("image_id", "category_id"),
}


def parse_coco(dataset: Any, path: Path) -> AnnotationSet:
    """Convert the parsed content of a COCO file. An annotation without geometry is a tag."""
    validate_coco(dataset, path)
    class_names = {
        category["id"]: normalize_name(str(category["name"])) or DEFAULT_CLASS_NAME
        for category in dataset["categories"]
    }
    shapes: dict[Any, list[ObjectAnnotation]] = {image["id"]: [] for image in dataset["images"]}
    tags: dict[Any, list[str]] = {}
    for number, entry in enumerate(dataset["annotations"], 1):
        name = class_names[entry["category_id"]]
        if not (entry.get("bbox") or entry.get("segmentation") or entry.get("keypoints")):
            tags.setdefault(entry["image_id"], []).append(name)
            continue
        position = f'entry {number} of "annotations"'
        shapes[entry["image_id"]].append(
            ObjectAnnotation(
                name, path, position, entry, parse_coco_shape, is_crowd=_is_crowd(entry)
            )
        )
    images = [
        ImageAnnotation(
            file_name=str(image["file_name"]),
            location=f"{path}, image {image['id']}",
            size=parse_declared_size(image.get("height"), image.get("width")),
            shapes=shapes[image["id"]],
            tags=tags.get(image["id"], ()),
            is_model_labeled=matches_checksum(
                image.get(CHECKSUM_KEY),
                ((shape.name, shape.raw_geometry.get("bbox")) for shape in shapes[image["id"]]),
            ),
        )
        for image in dataset["images"]
    ]
    return AnnotationSet("COCO", list(class_names.values()), images)


def validate_coco(dataset: Any, path: Path) -> None:
    """Check the sections, their required fields, and the image and category ids."""
    for section, fields in _REQUIRED_FIELDS.items():
        entries = dataset.get(section) if isinstance(dataset, dict) else None
        if not isinstance(entries, list):
            raise InputError(
                f'{path}: no "{section}" list. Pass a COCO file with images, categories and '
                "annotations."
            )
        if entries and isinstance(entries[0], dict) and "segments_info" in entries[0]:
            raise InputError(f"{path}: COCO panoptic files are not read. Pass an instances file.")
        for number, entry in enumerate(entries, 1):
            for field in fields:
                if not (
                    isinstance(entry, dict) and isinstance(entry.get(field), (int, float, str))
                ):
                    raise InputError(
                        f'{path}, entry {number} of "{section}": no "{field}". Add it.'
                    )
    for section, field in (("images", "image_id"), ("categories", "category_id")):
        ids = set()
        for number, entry in enumerate(dataset[section], 1):
            if entry["id"] in ids:
                raise InputError(
                    f'{path}, entry {number} of "{section}": duplicate id {entry["id"]!r}. '
                    "Make the ids unique."
                )
            ids.add(entry["id"])
        for number, entry in enumerate(dataset["annotations"], 1):
            if entry[field] not in ids:
                raise InputError(
                    f'{path}, entry {number} of "annotations": {field} {entry[field]!r} is not in '
                    f'"{section}". Add it or remove the annotation.'
                )


def parse_coco_shape(entry: dict[str, Any], size: Size) -> Shape:
    """Parse an annotation. The box is `bbox`, or else that of the segmentation or keypoints."""
    shape = parse_segmentation(entry.get("segmentation"))
    if (box := _parse_bbox(entry.get("bbox"))) is not None:
        return shape._replace(box=box) if shape and shape.has_area else Shape(box)
    if shape is not None:
        return shape
    keypoints = np.array(entry.get("keypoints") or (), np.float64).reshape(-1, 3)
    if (is_labeled := keypoints[:, 2] > 0).any():
        box = compute_bounding_box(parse_points(keypoints[is_labeled, :2]))
        return Shape(box, has_area=box[0] < box[2] and box[1] < box[3])
    x, y = parse_points((entry.get("bbox") or (0, 0))[:2])[0].tolist()
    return Shape((x, y, x, y), has_area=False)


def parse_segmentation(segmentation: Any) -> Shape | None:
    """Parse a list of polygons, one flat polygon or an RLE. Return None if it is empty."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return _parse_rle(segmentation)
    is_flat = isinstance(segmentation[0], int | float | str)
    polygons = [segmentation] if is_flat else [polygon for polygon in segmentation if len(polygon)]
    if len(polygons) >= 3 and all(np.shape(polygon) == (2,) for polygon in polygons):
        polygons = [polygons]  # One polygon as a list of [x, y] pairs.
    return create_polygon_shape(list(map(parse_points, polygons))) if polygons else None


def _is_crowd(entry: dict[str, Any]) -> bool:
    # CVAT sets iscrowd on every RLE mask. Its exports are recognizable by "attributes".
    is_brush_mask = "attributes" in entry and isinstance(entry.get("segmentation"), dict)
    return entry.get("iscrowd") in (1, "1") and not is_brush_mask


def _parse_bbox(bbox: Any) -> Box | None:
    """Convert [x, y, width, height] to xyxy. Return None if it is missing or has no area."""
    if not bbox:
        return None
    x, y, *extent = parse_points(bbox).ravel().tolist()
    if len(extent) != 2 or min(extent) < 0:
        raise ValueError(f"bbox {bbox} is not [x, y, width, height]")
    return (x, y, x + extent[0], y + extent[1]) if min(extent) > 0 else None


def _parse_rle(segmentation: dict[str, Any]) -> Shape:
    height, width = map(int, segmentation["size"])
    rle = {"size": [height, width], "counts": segmentation["counts"]}
    if min(height, width) <= 0:
        raise ValueError(f"the RLE size is {[height, width]}")
    if isinstance(counts := segmentation["counts"], list):
        if sum(counts) != height * width:
            raise ValueError(f"the RLE counts sum to {sum(counts)}, not {height} x {width}")
        rle = coco_mask.frPyObjects(rle, height, width)
    x, y, box_width, box_height = map(int, coco_mask.toBbox(rle))
    box = x, y, x + box_width, y + box_height
    return Shape(box, partial(_rasterize_rle, rle, box), mask_size=(height, width))


def _rasterize_rle(rle: dict[str, Any], box: tuple[int, ...], size: Size) -> MaskPatch:
    if rle["size"] != list(size):
        raise ValueError(f"the RLE size is {rle['size']}, but the image size is {list(size)}")
    slices, _ = clip_box(box, size)
    pixels = decode_rle(rle)[slices].copy()
    if pixels.sum() != coco_mask.area(rle):  # Truncated counts leave pixels uninitialized.
        raise ValueError("the RLE counts are truncated")
    return MaskPatch(slices, pixels)
