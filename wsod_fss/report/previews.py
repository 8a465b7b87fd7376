"""The report's data for one image: a thumbnail, heatmaps, and a JSON entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from wsod_fss.exporters.labels import find_labels
from wsod_fss.images.drawing import downscale_image, draw_heatmap, encode_jpeg
from wsod_fss.results import Detections, Instances, Segmentation

THUMBNAIL_SIDE = 512
HEATMAP_SIDE = 224
MAX_HEATMAP_CLASSES = 8
MAX_CONTOURS = 60


@dataclass
class Preview:
    """One image's part of the report."""

    report_entry: dict[str, Any]
    """JSON for report.js, in thumbnail pixels. Each of its `objects` is a label and a score,
    followed by a detection's xyxy box or an instance's SVG path."""
    thumbnail: bytes
    heatmaps: bytes | None
    """A JPEG sprite sheet: a row per item of `heatmap_classes`, a column per item of `stages`."""


def _format_svg_path(mask: np.ndarray, origin: Sequence[int] = (0, 0), scale: float = 1) -> str:
    """Outline an (h, w) bool mask whose first pixel is at the xy `origin`, scaled by `scale`."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:MAX_CONTOURS]
    tolerance = min(0.8 / scale, 0.03 * max(mask.shape))
    rings = (cv2.approxPolyDP(contour, tolerance, True) + origin for contour in largest)
    scaled_rings = (((ring.ravel() + 0.5) * scale - 0.5).round(1) for ring in rings)
    return "".join(f"M{' '.join(f'{value:g}' for value in ring)}Z" for ring in scaled_rings)


def _list_instances(instances: Instances, scale: float) -> list[list[Any]]:
    return [
        [int(label), _round_score(score), _format_svg_path(mask, box[:2], scale)]
        for label, score, box, mask in zip(
            instances.labels,
            instances.scores,
            instances.boxes.astype(int),
            instances.cropped_masks,
            strict=True,
        )
    ]


def _round_score(value: float) -> float:
    return round(float(value), 4)


def create_preview(rgb: np.ndarray, result: Segmentation | Detections) -> Preview:
    """Render a result. `rgb` is the upright (h, w, 3) image at any scale."""
    rgb = downscale_image(rgb, THUMBNAIL_SIDE)
    height, width = rgb.shape[:2]
    contours = {}
    if result.mask is not None:
        label_map = cv2.resize(result.mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        contours = {
            label: _format_svg_path(label_map == label + 1) for label in find_labels(result.mask)
        }

    objects: list[list[Any]]
    if isinstance(result, Segmentation):
        presence, stages = result.presence, {"score": result.score_maps}
        objects = [[label, _round_score(presence[label])] for label in contours]
        if result.instances is not None:
            objects = _list_instances(result.instances, max(width, height) / max(result.size))
            contours = {}
    else:
        presence, stages = result.tag_scores, result.stage_maps
        scale = np.tile([width / result.size[1], height / result.size[0]], 2)
        objects = [
            [int(label), _round_score(score), *(box * scale).round(1).tolist()]
            for label, score, box in zip(result.labels, result.scores, result.boxes, strict=True)
        ]

    # The predicted classes, then the most probable other class, which may be a false negative.
    predicted_labels = {item[0] for item in objects}
    ranked_labels = sorted(
        range(len(presence)), key=lambda k: (k not in predicted_labels, -presence[k])
    )
    heatmap_labels = ranked_labels[: min(len(predicted_labels) + 1, MAX_HEATMAP_CLASSES)]
    heatmaps = None
    if stages:
        tile = downscale_image(rgb, HEATMAP_SIDE)
        rows = [
            np.hstack([draw_heatmap(tile, s[k]) for s in stages.values()]) for k in heatmap_labels
        ]
        heatmaps = encode_jpeg(np.vstack(rows))

    report_entry = {
        "size": [width, height],
        "certainty": _round_score(np.abs(2 * presence - 1).min()),
        "objects": objects,
        "contours": {str(label): path for label, path in contours.items()},
        "stages": list(stages),
        "heatmap_classes": [[label, _round_score(presence[label])] for label in heatmap_labels],
    }
    return Preview(report_entry, encode_jpeg(rgb), heatmaps)
