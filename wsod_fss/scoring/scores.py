"""The scores of a predictions file: as JSON, as a table and as a plot."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.text import escape_unprintable
from wsod_fss.scoring.metrics import MatchCounts, ObjectScores, count_pixels, score_objects
from wsod_fss.scoring.objects import LabeledImage

_MEAN_KEYS = {
    "AP50": "mAP_50",
    "AP": "mAP",
    "mask_AP50": "mask_mAP_50",
    "mask_AP": "mask_mAP",
    "mask_IoU": "mask_mIoU",
}


@dataclass
class PredictionScores:
    """The result of `score_predictions`. Scores are in percent, and None where undefined."""

    metrics: dict[str, Any]
    """The object that `wsod-fss eval --json` prints; docs/eval.md lists its keys."""
    curves: dict[str, tuple[np.ndarray, np.ndarray]] = field(repr=False)
    """Each class's interpolated (precision, recall) of the boxes at IoU 0.5, from 0 to 1."""

    @property
    def text(self) -> str:
        """The table and the notes that `wsod-fss eval` prints."""
        metrics, per_class = self.metrics, self.metrics["per_class"]
        keys = list(next(iter(per_class.values())))
        rows = [["class", *(key.replace("_", " ") for key in keys)]]
        rows += [[name, *(values[key] for key in keys)] for name, values in per_class.items()]
        if len(per_class) > 1:
            rows.append(["all", *(metrics[_MEAN_KEYS.get(key, key)] for key in keys)])
        cells = [list(map(_format_cell, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [f"Images scored: {metrics['image_count']}. Scores are in percent.", ""]
        for name, *values in cells:
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]))
        notes = [f"Note: {escape_unprintable(note)}" for note in metrics["notes"]]
        return "\n".join([*lines, "", *notes]).rstrip()

    def save_plot(self, directory: str | os.PathLike) -> Path:
        """Write precision_recall.png or, without boxes, mask_iou.png, and return its path.

        No file is replaced: if one of that name has other content, the name gets a number.
        """
        from wsod_fss.report.plots import plot_class_scores, plot_precision_recall

        if self.curves:
            stem, content = "precision_recall", plot_precision_recall(self.curves)
        else:
            ious = {name: row["mask_IoU"] for name, row in self.metrics["per_class"].items()}
            defined = {name: iou for name, iou in ious.items() if iou is not None}
            stem, content = "mask_iou", plot_class_scores(defined, "mask IoU (%)")
        for number in count(1):
            path = Path(directory, f"{stem}_{number}.png" if number > 1 else f"{stem}.png")
            if not os.path.lexists(path):
                write_atomically(path, content)
            with suppress(OSError):
                if path.is_file() and path.read_bytes() == content:
                    break
        return path


def compute_scores(
    images: Sequence[LabeledImage],
    classes: Sequence[str],
    mask_classes: Sequence[str],
    *,
    scores_boxes: bool,
    scores_instance_masks: bool,
) -> PredictionScores:
    """Score `classes` by their boxes, and those among `mask_classes` by their masks too."""
    per_class: dict[str, dict[str, Any]] = {name: {} for name in classes}
    totals: dict[str, Any] = {}
    curves = {}
    if scores_boxes:
        box_scores = {name: score_objects(images, name, "bbox") for name in classes}
        totals |= _summarize_objects(_add_counts(x.counts for x in box_scores.values()))
        for name, scores in box_scores.items():
            per_class[name] |= _summarize_objects(scores.counts) | _compute_aps(scores)
            if scores.precisions is not None:
                curves[name] = scores.precisions[0], np.linspace(0, 1, scores.precisions.shape[1])
    if mask_classes:
        pixel_counts = {name: count_pixels(images, name) for name in mask_classes}
        if not scores_boxes:
            totals |= _compute_rates(_add_counts(pixel_counts.values()), "pixel_")
        for name, row in per_class.items():
            if scores_instance_masks:
                mask_scores = score_objects(images, name, "segm") if name in mask_classes else None
                row |= _compute_aps(mask_scores, "mask_")
            counts = pixel_counts.get(name, MatchCounts(0, 0, 0))
            if not scores_boxes:
                row |= _compute_rates(counts, "pixel_")
            union = counts.predicted + counts.ground_truth - counts.true_positives
            row["mask_IoU"] = _compute_percentage(counts.true_positives, union)
    for key, mean_key in _MEAN_KEYS.items():
        if key in per_class[classes[0]]:
            values = [row[key] for row in per_class.values() if row[key] is not None]
            totals[mean_key] = float(np.mean(values)) if values else None
    return PredictionScores({"image_count": len(images), **totals, "per_class": per_class}, curves)


def _add_counts(counts: Iterable[MatchCounts]) -> MatchCounts:
    return MatchCounts(*map(sum, zip(*counts, strict=True)))


def _compute_percentage(numerator: int, denominator: int) -> float | None:
    return 100 * numerator / denominator if denominator else None


def _compute_rates(counts: MatchCounts, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}precision": _compute_percentage(counts.true_positives, counts.predicted),
        f"{prefix}recall": _compute_percentage(counts.true_positives, counts.ground_truth),
    }


def _summarize_objects(counts: MatchCounts) -> dict[str, Any]:
    return {"objects": counts.ground_truth, "predictions": counts.predicted} | _compute_rates(
        counts
    )


def _compute_aps(scores: ObjectScores | None, prefix: str = "") -> dict[str, float | None]:
    if scores is None or scores.precisions is None:
        return {f"{prefix}AP50": None, f"{prefix}AP": None}
    return {
        f"{prefix}AP50": round(100 * float(scores.precisions[0].mean()), 10),
        f"{prefix}AP": round(100 * float(scores.precisions.mean()), 10),
    }


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}"
    return "-" if value is None else escape_unprintable(str(value))
