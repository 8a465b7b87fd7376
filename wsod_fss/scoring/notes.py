"""The notes that say what a score leaves out or assumes."""

from collections.abc import Mapping
from typing import Any

from wsod_fss.fileio.text import format_truncated_list, get_name_key
from wsod_fss.scoring.ground_truth import GroundTruth
from wsod_fss.scoring.predictions import Predictions

MAX_UNTRUNCATED_SCORE = 0.05
"""If every box scores higher, a score threshold has probably lowered the AP."""
_UNSCORED_DESCRIPTIONS = {
    "images_without_ground_truth": "predicted images that the ground truth does not list",
    "images_without_predictions": "ground-truth images that the predictions do not list",
    "classes_only_in_ground_truth": "ground-truth classes that the model does not have",
    "classes_only_in_predictions": "predicted classes that the ground truth does not have",
}


def list_notes(
    predicted: Predictions,
    gt: GroundTruth,
    matches: Mapping[str, str],
    unscored: Mapping[str, list[str]],
    metrics: Mapping[str, Any],
) -> list[str]:
    """Return one sentence or two for each caveat that applies."""
    notes = [
        f"Not scored, {_UNSCORED_DESCRIPTIONS[key]} ({len(names)}): {format_truncated_list(names)}."
        for key, names in unscored.items()
        if names
    ]
    if unscored["images_without_ground_truth"] and gt.format_name not in ("COCO", "CVAT"):
        notes[0] += " For an image without objects, add an empty label file or mask."
    if gt.model_labeled_count:
        notes.append(
            f"The ground truth of {gt.model_labeled_count} of the {len(gt.images)} images is an "
            "unedited export of wsod-fss. It is model-labelled, so it measures agreement, not "
            "accuracy."
        )
    if box_only := sorted({*matches.values()} - {*metrics["per_class"]}):
        notes.append(f"Not scored, classes without masks: {format_truncated_list(box_only)}.")
    renames = [f'"{a}" as "{b}"' for a, b in matches.items() if get_name_key(a) != get_name_key(b)]
    if renames:
        notes.append(
            f"Ground-truth classes scored under another name: {format_truncated_list(renames)}."
        )
    if ignored := [f"{kind} ({count})" for kind, count in gt.ignored_counts.items() if count]:
        notes.append(f"Ignored in the ground truth: {', '.join(ignored)}.")
    scores = [item.score for image in gt.images for item in image.predictions]
    if not scores:
        notes.append("The scored images have no predictions.")
    elif predicted.kind == "box" and "mAP" in metrics and min(scores) > MAX_UNTRUNCATED_SCORE:
        notes.append(
            f"The lowest score is {min(scores):.2f}, and AP covers only the boxes in the file. For "
            "AP over all thresholds, run `detect --score-thr 0.001` into another directory."
        )
    return notes
