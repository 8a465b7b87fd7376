"""The boxes and masks of one image, drawn or predicted, and the COCO files that store them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsod_fss.annotations.readers.coco_json import validate_coco
from wsod_fss.errors import InputError
from wsod_fss.exporters.labels import ImageLabels, Region, encode_regions
from wsod_fss.fileio.text import read_json

_COCO_INFO = {"description": "Annotations from wsod-fss app"}


class NamedBox(NamedTuple):
    """A box in continuous pixels of the upright image. Only a predicted box has a score."""

    name: str
    xyxy: Sequence[float]
    score: float | None = None


@dataclass(frozen=True)
class Annotation:
    """The objects of an image whose upright (H, W) is `size`. With none, it is a negative."""

    size: tuple[int, int]
    boxes: list[NamedBox] = field(default_factory=list)
    masks: dict[str, str] = field(default_factory=dict)
    """Each class name's pixels, in COCO's compressed run-length encoding."""

    @property
    def class_names(self) -> list[str]:
        """The distinct classes of the masks and boxes."""
        return list(dict.fromkeys([*self.masks, *(box.name for box in self.boxes)]))

    def decode_label_map(self, classes: list[str], size: tuple[int, int]) -> np.ndarray:
        """Return the masks as uint8 of shape `size`: 0 is background, k is `classes[k - 1]`."""
        regions = [Region(classes.index(name), 1, counts) for name, counts in self.masks.items()]
        label_map = ImageLabels("", *self.size, None, regions).decode_label_map()
        return resize_label_map(label_map, size)

    def rename_class(self, old_name: str, new_name: str) -> "Annotation":
        """Return a copy in which the class `old_name` is `new_name`."""
        names = {old_name: new_name}
        return replace(
            self,
            boxes=[box._replace(name=names.get(box.name, box.name)) for box in self.boxes],
            masks={names.get(name, name): counts for name, counts in self.masks.items()},
        )


def resize_label_map(label_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize an (h, w) uint8 label map to the (H, W) `size`."""
    return cv2.resize(label_map, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def encode_masks(label_map: np.ndarray, classes: Sequence[str]) -> dict[str, str]:
    """Convert an (H, W) uint8 label map, in which k is `classes[k - 1]`, to `Annotation.masks`."""
    regions = encode_regions(label_map, np.ones(len(classes)))
    return {classes[region.label]: region.counts for region in regions}


def format_coco(annotations: dict[str, Annotation]) -> str:
    """Return a COCO file of the annotations, which are keyed by image name."""
    from pycocotools import mask as coco_mask

    names = sorted({name for item in annotations.values() for name in item.class_names})
    images, objects = [], list[dict[str, Any]]()
    for image_id, (file_name, item) in enumerate(sorted(annotations.items()), 1):
        height, width = item.size
        images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
        shapes: list[tuple[str, dict[str, Any]]] = []
        for name, (x1, y1, x2, y2), _ in item.boxes:
            bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            shapes.append((name, {"bbox": bbox, "area": round(bbox[2] * bbox[3], 2)}))
        for name, counts in item.masks.items():
            rle = {"size": [height, width], "counts": counts}
            bbox, area = coco_mask.toBbox(rle).tolist(), int(coco_mask.area(rle))
            shapes.append((name, {"bbox": bbox, "area": area, "segmentation": rle}))
        for name, shape in shapes:
            ids = {"image_id": image_id, "category_id": names.index(name) + 1}
            objects.append({"id": len(objects) + 1, **ids, "iscrowd": 0, **shape})
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    return json.dumps(
        {"info": _COCO_INFO, "images": images, "categories": categories, "annotations": objects}
    )


def read_coco(path: Path) -> dict[str, Annotation]:
    """Read a file from `format_coco`. Others are refused, as saving would drop their fields."""
    content = read_json(path)
    validate_coco(content, path)
    error = InputError(f"{path}: was not written by the app. Move it out of the project directory.")
    if content.get("info") != _COCO_INFO:
        raise error
    names = {category["id"]: str(category["name"]) for category in content["categories"]}
    try:
        by_id = {i["id"]: Annotation((i["height"], i["width"])) for i in content["images"]}
        for entry in content["annotations"]:
            annotation, name = by_id[entry["image_id"]], names[entry["category_id"]]
            if "segmentation" in entry:
                annotation.masks[name] = entry["segmentation"]["counts"]
            else:
                x, y, width, height = entry["bbox"]
                annotation.boxes.append(NamedBox(name, [x, y, x + width, y + height]))
    except (KeyError, TypeError, ValueError):
        raise error from None
    return {image["file_name"]: by_id[image["id"]] for image in content["images"]}
