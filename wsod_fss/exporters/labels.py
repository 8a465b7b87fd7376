"""One image's predictions, in the compact form that every writer takes."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from wsod_fss.annotations.readers.geometry import MaskPatch
from wsod_fss.exporters.rle import decode_patch

AnnotationKind = Literal["box", "instance mask", "class mask"]


class Box(NamedTuple):
    """A detection, with a 0-based label and continuous pixel coordinates."""

    label: int
    score: float
    xyxy: list[float]


class Region(NamedTuple):
    """All pixels of one 0-based class, or of one of its instances."""

    label: int
    score: float
    counts: str
    """COCO's compressed run-length encoding."""


class Polygon(NamedTuple):
    """One instance, or one connected component of a class."""

    label: int
    score: float
    coordinates: list[int]
    """x1, y1, x2, y2, ... along pixel edges."""


@dataclass
class ImageLabels:
    """The predictions for the image `name`, of `height` x `width` px when upright."""

    name: str
    height: int
    width: int
    boxes: list[Box] | None
    """None if the model predicts no boxes; its objects are then `object_regions`."""
    regions: list[Region] | None
    """A region per class. None if the model predicts no masks."""
    polygons: list[Polygon] | None = None
    """The outlines of `object_regions`, if `boxes` is None."""
    instances: list[Region] | None = None
    """A non-empty region per instance. None if the model does not separate instances."""

    @property
    def object_regions(self) -> list[Region]:
        """The instances if the model separates them, and otherwise the classes' regions."""
        return (self.regions or []) if self.instances is None else self.instances

    @property
    def annotation_kind(self) -> AnnotationKind:
        """What one annotation of predictions.json describes."""
        if self.boxes is not None:
            return "box"
        return "class mask" if self.instances is None else "instance mask"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ImageLabels":
        """Rebuild an instance from the JSON of its `vars`."""
        boxes, regions, polygons = fields["boxes"], fields["regions"], fields["polygons"]
        instances = fields.get("instances")  # Absent from the records of earlier releases.
        return cls(
            fields["name"],
            fields["height"],
            fields["width"],
            None if boxes is None else [Box(*box) for box in boxes],
            None if regions is None else [Region(*region) for region in regions],
            None if polygons is None else [Polygon(*polygon) for polygon in polygons],
            None if instances is None else [Region(*instance) for instance in instances],
        )

    def get_coco_rle(self, region: Region) -> dict[str, Any]:
        """Return a region as a COCO `segmentation` value."""
        return {"size": [self.height, self.width], "counts": region.counts}

    def decode_region(self, region: Region) -> MaskPatch:
        """Return a region's mask, cropped to its extent."""
        return decode_patch(region.counts, (self.height, self.width))

    def decode_label_map(self) -> np.ndarray:
        """Return (H, W) uint8: 0 is background, k is label k - 1."""
        label_map = np.zeros((self.height, self.width), np.uint8)
        for region in self.regions or ():
            slices, pixels = self.decode_region(region)
            np.copyto(label_map[slices], region.label + 1, where=pixels)
        return label_map


def find_labels(label_map: np.ndarray) -> list[int]:
    """Return the 0-based classes that occur in an (H, W) uint8 label map."""
    counts = cv2.calcHist([label_map], [0], None, [256], [0, 256])
    return np.flatnonzero(counts.ravel()[1:]).tolist()


def encode_regions(label_map: np.ndarray, class_scores: np.ndarray) -> list[Region]:
    """Run-length encode each class of an (H, W) uint8 label map, with its (classes,) score."""
    # COCO's runs are column-major; OpenCV transposes several times faster than NumPy.
    columns = cv2.transpose(label_map)
    return [
        Region(
            label,
            round(float(class_scores[label]), 6),
            coco_mask.encode((columns == label + 1).view(np.uint8).T)["counts"].decode(),
        )
        for label in find_labels(label_map)
    ]
