"""One class's average precision, from pycocotools, and its pixel counts."""

import contextlib
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from wsod_fss.annotations.coco import index_coco
from wsod_fss.annotations.readers.structures import IGNORE_LABEL
from wsod_fss.scoring.objects import LabeledImage, LabeledObject

IouType = Literal["bbox", "segm"]
MIN_IOU = 0.5
_IOU_CHUNK_SIZE = 512


class MatchCounts(NamedTuple):
    """Counts of objects or of pixels, without the ignored ones."""

    true_positives: int
    predicted: int
    ground_truth: int


class ObjectScores(NamedTuple):
    """The scores of one class. `counts` is at `MIN_IOU`."""

    counts: MatchCounts
    precisions: np.ndarray | None
    """(10 IoU thresholds, 101 recalls), interpolated. None if the class has no object."""


def score_objects(images: Sequence[LabeledImage], name: str, iou_type: IouType) -> ObjectScores:
    """Run COCO's evaluation for the class `name`, without its limit of 100 objects per image."""
    gts: list[dict[str, Any]] = []
    predictions: list[dict[str, Any]] = []
    group_count = 1
    for image in images:
        image_gts = _convert_objects(_select_ground_truth(image, name), image, iou_type, True)
        selected = [item for item in image.predictions if item.name == name]
        image_predictions = _convert_objects(selected, image, iou_type, False)
        # COCOeval loops in Python over every pair of objects in an image, so each group of
        # overlapping objects becomes an image of its own. Images 0 and -1 hold the other ground
        # truth and the other predictions.
        groups = _group_overlapping(image_gts, image_predictions, iou_type)
        is_shared = np.bincount(groups)[groups] > 1
        entries = image_gts + image_predictions
        for entry, group, has_match in zip(entries, groups.tolist(), is_shared, strict=True):
            entry["image_id"] = group_count + group if has_match else -("score" in entry)
        group_count += len(entries)
        gts += image_gts
        predictions += image_predictions
    # Ranks replace the scores, so that the grouping does not reorder equal scores.
    for rank, entry in enumerate(sorted(predictions, key=lambda entry: -entry["score"])):
        entry["score"] = -rank
    return _run_coco_evaluation(gts, predictions, iou_type)


def count_pixels(images: Iterable[LabeledImage], name: str) -> MatchCounts:
    """Sum over images. Crowds, ignore regions and objects without a mask are left out."""
    totals = np.zeros(3, np.int64)
    for image in images:
        gts = _select_ground_truth(image, name)
        predictions = [item for item in image.predicted_masks if item.name == name]
        if not predictions and all(item.name == IGNORE_LABEL for item in gts):
            continue
        is_object = _draw_union([x for x in gts if x.counts and not x.is_crowd], image)
        is_predicted = _draw_union(predictions, image)
        for item in gts:
            if item.is_crowd or not item.counts:
                slices, pixels = item.decode_mask(image.size)
                is_predicted[slices] &= is_object[slices] | ~pixels
        totals += list(map(np.count_nonzero, (is_predicted & is_object, is_predicted, is_object)))
    return MatchCounts(*totals.tolist())


def _select_ground_truth(image: LabeledImage, name: str) -> list[LabeledObject]:
    return [item for item in image.ground_truth if item.name in (name, IGNORE_LABEL)]


def _draw_union(objects: Iterable[LabeledObject], image: LabeledImage) -> np.ndarray:
    mask = np.zeros(image.size, bool)
    for item in objects:
        slices, pixels = item.decode_mask(image.size)
        mask[slices] |= pixels
    return mask


def _convert_objects(
    objects: Iterable[LabeledObject], image: LabeledImage, iou_type: IouType, is_ground_truth: bool
) -> list[dict[str, Any]]:
    entries = []
    for item in objects:
        x1, y1, x2, y2 = item.box
        # COCOeval ignores an object outside its area range, but matches it by the usual IoU.
        entry: dict[str, Any] = {"area": -1 if item.is_difficult else 1, "category_id": 1}
        entry["bbox"] = [x1, y1, x2 - x1, y2 - y1]
        if iou_type == "segm":
            entry["segmentation"] = item.get_rle(image.size)
        if is_ground_truth:
            entry["iscrowd"] = item.is_crowd or (iou_type == "segm" and not item.counts)
        else:
            entry["score"] = item.score
        entries.append(entry)
    return entries


def _group_overlapping(gts: list[dict], predictions: list[dict], iou_type: IouType) -> np.ndarray:
    """Label the connected components of the graph of possible matches: (gts + predictions,)."""
    node_count = len(gts) + len(predictions)
    if not gts or not predictions:
        return np.arange(node_count)
    key = "bbox" if iou_type == "bbox" else "segmentation"
    gt_shapes, is_crowd = [gt[key] for gt in gts], [gt["iscrowd"] for gt in gts]
    edges = []
    for start in range(0, len(predictions), _IOU_CHUNK_SIZE):
        shapes = [entry[key] for entry in predictions[start : start + _IOU_CHUNK_SIZE]]
        pairs = np.argwhere(coco_mask.iou(shapes, gt_shapes, is_crowd) >= MIN_IOU)
        edges.append(np.add(pairs, (len(gts) + start, 0)))
    rows, columns = np.concatenate(edges).T
    graph = coo_array((np.ones(len(rows)), (rows, columns)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _run_coco_evaluation(
    gts: list[dict], predictions: list[dict], iou_type: IouType
) -> ObjectScores:
    image_ids = {0, *(entry["image_id"] for entry in gts + predictions)}
    images = [{"id": image_id, "height": 0, "width": 0} for image_id in image_ids]
    shared = {"images": images, "categories": [{"id": 1}]}
    datasets = (
        index_coco(shared | {"annotations": [x | {"id": k} for k, x in enumerate(entries, 1)]})
        for entries in (gts, predictions)
    )
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*datasets, iou_type)
        evaluation.params.areaRng = [[0, math.inf]]
        evaluation.params.maxDets = [max(1, len(predictions))]
        evaluation.evaluate()
        evaluation.accumulate()
    totals = np.zeros(3, np.int64)
    for result in filter(None, evaluation.evalImgs):
        is_counted, is_matched = result["dtIgnore"][0] == 0, result["dtMatches"][0] > 0
        flags = is_counted & is_matched, is_counted, result["gtIgnore"] == 0
        totals += list(map(np.count_nonzero, flags))
    counts = MatchCounts(*totals.tolist())
    precisions = evaluation.eval["precision"][:, :, 0, 0, 0]
    return ObjectScores(counts, precisions if counts.ground_truth else None)
