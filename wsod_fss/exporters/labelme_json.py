"""LabelMe JSON: rectangles from a detector, polygons from a segmenter."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, compute_checksum
from wsod_fss.exporters.labels import ImageLabels
from wsod_fss.exporters.polygons import iterate_region_polygons


def _iterate_shapes(labels: ImageLabels) -> Iterator[tuple[int, float, str, list[list[float]]]]:
    for label, score, xyxy in labels.boxes or ():
        yield label, score, "rectangle", [xyxy[:2], xyxy[2:]]
    if labels.boxes is None:
        for region, polygon in iterate_region_polygons(labels):
            yield region.label, region.score, "polygon", polygon.astype(float).tolist()


def format_labelme_json(labels: ImageLabels, names: Sequence[str], image_path: str) -> str:
    """Return the file's text. `image_path` is relative to the JSON file's directory."""
    shapes: list[dict[str, Any]] = [
        {
            "label": names[label],
            "points": points,
            "group_id": None,
            "description": f"score {score:.3f}",
            "shape_type": shape_type,
            "flags": {},
        }
        for label, score, shape_type, points in _iterate_shapes(labels)
    ]
    return json.dumps(
        {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_path,
            "imageData": None,
            "imageHeight": labels.height,
            "imageWidth": labels.width,
            CHECKSUM_KEY: compute_checksum((shape["label"], shape["points"]) for shape in shapes),
        }
    )
