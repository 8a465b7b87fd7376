"""Scoring the results of `detect` and `segment` against ground truth."""

import os
from collections.abc import Sequence
from pathlib import Path

from wsod_fss.annotations.readers.structures import IGNORE_LABEL
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list
from wsod_fss.jobs.output_directory import STATE_DIRECTORY
from wsod_fss.jobs.records import read_record
from wsod_fss.jobs.store import PREDICTIONS_FILENAME
from wsod_fss.scoring.ground_truth import MASK_FORMAT_NAME, GroundTruth, read_ground_truth
from wsod_fss.scoring.matching import match_classes
from wsod_fss.scoring.notes import list_notes
from wsod_fss.scoring.objects import LabeledObject
from wsod_fss.scoring.predictions import Predictions, read_predictions
from wsod_fss.scoring.scores import PredictionScores, compute_scores


def score_predictions(
    predictions: str | os.PathLike,
    ground_truth: str | os.PathLike,
    *,
    match_class: str | Sequence[str] = (),
) -> PredictionScores:
    """Score the images and classes that both sides have, and list the others. Writes no file.

    Args:
        predictions: A predictions.json, or the output directory that contains it.
        ground_truth: A COCO, VOC, YOLO, LabelMe or CVAT file or directory, or a directory of
            mask images.
        match_class: "NAME=CLASS" scores the predicted class NAME against the ground truth's
            CLASS, and "NAME=all" against all of its classes.

    Returns:
        `.metrics` is the dict that `wsod-fss eval --json` prints, and `.text` its table.
        `.save_plot(directory)` writes the plot.
    """
    path, gt_path = Path(predictions), Path(ground_truth)
    predicted = read_predictions(path / PREDICTIONS_FILENAME if path.is_dir() else path)
    gt = read_ground_truth(gt_path, predicted.images)
    if all(item.is_crowd or item.is_difficult for x in gt.images for item in x.ground_truth):
        raise InputError(
            f"{gt_path}: has no box or mask to score against in the {len(gt.images)} images that "
            "it shares with the predictions."
        )
    is_label_map = gt.format_name == MASK_FORMAT_NAME
    rules = [match_class] if isinstance(match_class, str) else match_class
    matches = match_classes(gt.classes, predicted.classes, rules, is_label_map)
    classes = [name for name in dict.fromkeys(predicted.classes) if name in matches.values()]
    unscored = _list_unscored(predicted, gt, matches)
    for image in gt.images:
        image.ground_truth = [x for x in image.ground_truth if x.name in {*matches, IGNORE_LABEL}]
        for item in image.ground_truth:
            item.name = matches.get(item.name, item.name)

    mask_classes = _list_mask_classes(gt, classes, gt_path)
    if mask_classes and not predicted.has_masks:
        _add_detector_masks(predicted)
    mask_classes = mask_classes if predicted.has_masks else []
    scores_boxes = predicted.kind != "class mask" and not is_label_map
    if not scores_boxes and not mask_classes:
        raise InputError(
            f"{predicted.path}: has only boxes, and {gt_path} only masks of classes. Give an "
            "annotation file with boxes."
            if is_label_map
            else f"{predicted.path}: has one mask per class, and {gt_path} only boxes. Run "
            "`segment --instances`, or give ground truth with masks."
        )
    scores = compute_scores(
        gt.images,
        classes if scores_boxes else mask_classes,
        mask_classes,
        scores_boxes=scores_boxes,
        scores_instance_masks=scores_boxes and predicted.kind == "instance mask",
    )
    notes = list_notes(predicted, gt, matches, unscored, scores.metrics)
    if is_label_map and (gt_path.absolute().parent / STATE_DIRECTORY).is_dir():
        notes.append(
            "The ground truth is an output of wsod-fss. Masks that you have not corrected are "
            "model-labelled, and their scores measure agreement, not accuracy."
        )
    scores.metrics |= unscored | {"notes": notes}
    return scores


def _list_unscored(
    predicted: Predictions, gt: GroundTruth, matches: dict[str, str]
) -> dict[str, list[str]]:
    scored_names = {image.name for image in gt.images}
    used_classes = {item.name for image in gt.images for item in image.ground_truth}
    predicted_classes = {item.name for image in gt.images for item in image.predictions}
    return {
        "images_without_ground_truth": [
            image.name for image in predicted.images if image.name not in scored_names
        ],
        "images_without_predictions": gt.unmatched_names,
        "classes_only_in_ground_truth": sorted(used_classes - {*matches, IGNORE_LABEL}),
        "classes_only_in_predictions": sorted(predicted_classes - {*matches.values()}),
    }


def _list_mask_classes(gt: GroundTruth, classes: Sequence[str], gt_path: Path) -> list[str]:
    """Return all classes but those annotated only with boxes, or none if no class has a mask."""
    objects = [
        item
        for image in gt.images
        for item in image.ground_truth
        if not (item.is_crowd or item.is_difficult)
    ]
    if not objects:
        raise InputError(
            f"{gt_path}: has no box or mask of {format_truncated_list(classes)} in the predicted "
            "images. Pair other classes with --match-class NAME=CLASS."
        )
    with_masks = {item.name for item in objects if item.counts}
    box_only = {item.name for item in objects} - with_masks
    return [name for name in classes if with_masks and name not in box_only]


def _add_detector_masks(predicted: Predictions) -> None:
    """Take the masks of a detector's segmentation stage from the records of its job."""
    if predicted.path.name != PREDICTIONS_FILENAME:
        return
    for image in predicted.images:
        record = read_record(predicted.path.parent, image.name)
        if not record or (labels := record.labels).regions is None:
            return
        if (labels.height, labels.width) != image.size or any(
            region.label >= len(predicted.classes) for region in labels.regions
        ):
            return
        image.predicted_masks = [
            LabeledObject(predicted.classes[label], (0, 0, labels.width, labels.height), counts)
            for label, _, counts in labels.regions
        ]
    predicted.has_masks = True
