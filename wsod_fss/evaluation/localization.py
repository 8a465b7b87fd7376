"""CorLoc, and the types of localization error."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures.bbox import bbox_overlaps

MATCH_IOU_THRESHOLD = 0.5
ERROR_TYPES = ("correct", "part", "merged", "context", "wrong class", "background", "missed")


def classify_top_box(result: dict, label: int) -> str:
    """Return the entry of `ERROR_TYPES` for one image's top box of a class that it contains.

    `result` comes from `collect_boxes`. Difficult objects count like any other.
    """
    detections = result["detections"][label]
    if not len(detections):
        return "missed"
    box = torch.from_numpy(detections[[detections[:, 4].argmax()], :4]).double()
    gt_bboxes = torch.from_numpy(
        np.concatenate([result["bboxes"], result["bboxes_ignore"]])
    ).double()
    is_class = np.concatenate([result["labels"], result["labels_ignore"]]) == label
    ious = bbox_overlaps(box, gt_bboxes)[0]
    if ious[is_class].max() >= MATCH_IOU_THRESHOLD:
        return "correct"
    if bbox_overlaps(box, gt_bboxes[is_class], "iof").max() > 0.7:
        return "part"
    if num_covered := (bbox_overlaps(gt_bboxes[is_class], box, "iof") > 0.5).sum():
        return "merged" if num_covered > 1 else "context"
    return "wrong class" if ious.max() >= MATCH_IOU_THRESHOLD else "background"


def compute_error_rates(results: Sequence[dict]) -> dict[int, dict[str, float]]:
    """Per class, the percentage of its images with each type of top box; "correct" is CorLoc."""
    types = defaultdict(list)
    for result in results:
        for label in {*result["labels"].tolist(), *result["labels_ignore"].tolist()}:
            types[label].append(classify_top_box(result, label))
    return {
        label: {name: 100 * items.count(name) / len(items) for name in ERROR_TYPES}
        for label, items in sorted(types.items())
    }
