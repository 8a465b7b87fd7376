"""COCO files, generated in chunks so that memory does not grow with the image count."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, compute_checksum
from wsod_fss.exporters.labels import ImageLabels
from wsod_fss.fileio.atomic import encode_text

DESCRIPTION = "Predicted by wsod_fss"


def format_coco_json(
    names: Sequence[str],
    get_labels: Callable[[], Iterable[ImageLabels]],
    description: str = DESCRIPTION,
    as_polygons: bool = False,
) -> Iterator[str]:
    """Yield the text of a COCO file.

    Args:
        names: The class names; category ids count from 1.
        get_labels: Returns the same images on each call.
        description: The value of `info.description`.
        as_polygons: Write for annotation tools: one polygon annotation per instance or connected
            component, in place of the RLE annotations, and only valid Unicode in names.
    """

    def format_name(name: str) -> str:
        return encode_text(name).decode() if as_polygons else name

    get_annotations = _iterate_polygon_annotations if as_polygons else _iterate_annotations

    def describe_image(labels: ImageLabels) -> dict[str, Any]:
        boxes = ((names[x["category_id"] - 1], x["bbox"]) for x in get_annotations(labels))
        size = {"width": labels.width, "height": labels.height}
        return {
            "file_name": format_name(labels.name),
            **size,
            CHECKSUM_KEY: compute_checksum(boxes),
        }

    info = {"description": description}
    if not as_polygons and (first_image := next(iter(get_labels()), None)):
        info["annotation_kind"] = first_image.annotation_kind
    yield '{"info": ' + json.dumps(info) + ', "licenses": []'
    yield from _format_array("categories", ({"name": format_name(name)} for name in names))
    yield from _format_array("images", map(describe_image, get_labels()))
    yield from _format_array(
        "annotations",
        (
            {"image_id": image_id, "iscrowd": 0, **annotation}
            for image_id, labels in enumerate(get_labels(), 1)
            for annotation in get_annotations(labels)
        ),
    )
    yield "}\n"


def _iterate_annotations(labels: ImageLabels) -> Iterator[dict[str, Any]]:
    if labels.boxes is not None:
        for label, score, (x1, y1, x2, y2) in labels.boxes:
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            yield {
                "category_id": label + 1,
                "bbox": [x1, y1, width, height],
                "area": round(width * height, 2),
                "score": score,
            }
        return
    for region in labels.object_regions:
        rle = labels.get_coco_rle(region)
        yield {
            "category_id": region.label + 1,
            "bbox": coco_mask.toBbox(rle).tolist(),
            "area": int(coco_mask.area(rle)),
            "score": region.score,
            "segmentation": rle,
        }


def _iterate_polygon_annotations(labels: ImageLabels) -> Iterator[dict[str, Any]]:
    if labels.boxes is not None:
        # Datumaro warns about each annotation without this key.
        yield from ({**box, "segmentation": []} for box in _iterate_annotations(labels))
    for label, score, coordinates in labels.polygons or ():
        points = np.array(coordinates, np.int32).reshape(-1, 2)
        yield {
            "category_id": label + 1,
            "bbox": [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()],
            "area": cv2.contourArea(points),
            "score": score,
            "segmentation": [coordinates],
        }


def _format_array(key: str, items: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield a JSON array with one item per line, and ids from 1."""
    yield f',\n"{key}": ['
    for item_id, item in enumerate(items, 1):
        yield ("\n" if item_id == 1 else ",\n") + json.dumps({"id": item_id, **item})
    yield "\n]"
