"""VOC XML: a detector's boxes, or the bounding box of each instance or connected component."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from xml.etree import ElementTree

from pycocotools import mask as coco_mask

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, compute_checksum
from wsod_fss.exporters.labels import Box, ImageLabels
from wsod_fss.exporters.polygons import iterate_region_polygons

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _add_children(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        text = _INVALID_XML_CHARACTERS.sub("\ufffd", str(value))
        ElementTree.SubElement(parent, tag).text = text


def _compute_boxes(labels: ImageLabels) -> list[Box]:
    if labels.boxes is not None:
        return labels.boxes
    if labels.instances is not None:
        extents = (coco_mask.toBbox(labels.get_coco_rle(region)) for region in labels.instances)
        return [
            Box(region.label, region.score, [x, y, x + width, y + height])
            for region, (x, y, width, height) in zip(labels.instances, extents, strict=True)
        ]
    return [
        Box(region.label, region.score, [*polygon.min(axis=0), *polygon.max(axis=0) + 1])
        for region, polygon in iterate_region_polygons(labels)
    ]


def format_voc_xml(labels: ImageLabels, names: Sequence[str]) -> str:
    """Return the text of one image's annotation file."""
    root = ElementTree.Element("annotation")
    image_path = PurePosixPath(labels.name)
    _add_children(root, folder=image_path.parent, filename=image_path.name)
    _add_children(
        ElementTree.SubElement(root, "size"), width=labels.width, height=labels.height, depth=3
    )
    objects = []
    for label, score, xyxy in _compute_boxes(labels):
        element = ElementTree.SubElement(root, "object")
        _add_children(
            element, name=names[label], pose="Unspecified", truncated=0, difficult=0, score=score
        )
        # VOC coordinates are 1-based and inclusive.
        x1, y1, x2, y2 = (round(value) for value in xyxy)
        x1, y1 = min(x1 + 1, labels.width), min(y1 + 1, labels.height)
        x2, y2 = max(x1, x2), max(y1, y2)
        _add_children(ElementTree.SubElement(element, "bndbox"), xmin=x1, ymin=y1, xmax=x2, ymax=y2)
        objects.append((names[label], (x1, y1, x2, y2)))
    _add_children(root, **{CHECKSUM_KEY: compute_checksum(objects)})
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
