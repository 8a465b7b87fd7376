"""The boxes and masks of an image, in the one form that predictions and ground truth share."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from wsod_fss.annotations.readers import ObjectAnnotation
from wsod_fss.annotations.readers.geometry import (
    Box,
    MaskPatch,
    Size,
    compute_bounding_box,
    rasterize_box,
)
from wsod_fss.annotations.readers.structures import convert_geometry_errors
from wsod_fss.exporters.rle import decode_patch, encode_patch


@dataclass(slots=True)
class LabeledObject:
    """An object, or all pixels of a class. The name `IGNORE_LABEL` stands for every class."""

    name: str
    box: Box
    counts: str | None = None
    """The mask, as COCO's compressed run-length encoding."""
    score: float = 1.0
    is_crowd: bool = False
    """A region in which any number of predictions are neither right nor wrong."""
    is_difficult: bool = False

    def decode_mask(self, size: Size) -> MaskPatch:
        """Return the mask within an (H, W) image. An object without a mask fills its box."""
        return decode_patch(self.counts, size) if self.counts else rasterize_box(self.box, size)

    def get_rle(self, size: Size) -> dict[str, Any]:
        """Return `decode_mask` as a COCO `segmentation` value."""
        return {
            "size": list(size),
            "counts": self.counts or encode_patch(self.decode_mask(size), size),
        }


@dataclass
class LabeledImage:
    """The predictions for one image, and its ground truth once that is matched."""

    name: str
    size: Size
    predictions: list[LabeledObject]
    predicted_masks: list[LabeledObject]
    """The masks of `predictions` or, from a detector, of its segmentation stage."""
    ground_truth: list[LabeledObject] = field(default_factory=list)


def convert_annotation(annotation: ObjectAnnotation, size: Size) -> LabeledObject:
    """Parse a shape of an (H, W) image. Raises `InputError` if its coordinates are invalid."""
    shape, counts = annotation.parse_shape(size), None
    if shape.mask_size:  # The reader would decode the entire image for each instance.
        rle = annotation.raw_geometry["segmentation"]
        with convert_geometry_errors(annotation.location):
            if shape.mask_size != size:
                raise ValueError(f"the RLE size is {shape.mask_size}, but the image size is {size}")
            counts = rle["counts"]
            if isinstance(counts, list):
                counts = coco_mask.frPyObjects(rle, *size)["counts"].decode()
            decode_patch(counts, size)  # pycocotools does not terminate on invalid counts.
    elif shape.rasterize:
        counts = encode_patch(annotation.rasterize_patch(size), size)
    return LabeledObject(
        annotation.name,
        shape.box,
        counts,
        is_crowd=annotation.is_crowd,
        is_difficult=annotation.is_difficult,
    )


def merge_groups(
    objects: list[LabeledObject], group_ids: list[str | None], size: Size
) -> list[LabeledObject]:
    """Merge the shapes that have one class and one group id into one object."""
    groups = defaultdict(list)
    for index, (item, group_id) in enumerate(zip(objects, group_ids, strict=True)):
        groups[index if group_id is None else (item.name, group_id)].append(item)
    merged = []
    for parts in groups.values():
        item = parts[0]
        if len(parts) > 1:
            box = compute_bounding_box(np.reshape([part.box for part in parts], (-1, 2)))
            rles = [part.get_rle(size) for part in parts if part.counts]
            counts = coco_mask.merge(rles)["counts"].decode() if rles else None
            item = replace(item, box=box, counts=counts)
        merged.append(item)
    return merged
