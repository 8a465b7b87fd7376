"""Where a detector, or its proposals, go wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmdet.structures.bbox import bbox_overlaps
from mmengine.config import Config
from torch import tensor

from wsod_fss.apis.testing import (
    build_test_dataloader,
    iterate_predictions,
    open_detector,
    open_test_runner,
)
from wsod_fss.apis.training import build_dataset
from wsod_fss.errors import InputError
from wsod_fss.evaluation.detection import collect_boxes, compute_voc_curves
from wsod_fss.evaluation.localization import ERROR_TYPES, compute_error_rates
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.report.plots import plot_precision_recall
from wsod_fss.visualization.visualizer import draw_panels, save_panels


def analyze_errors(
    config: Config, model: str | Path, split: str | None, ids: Sequence[str] | None
) -> str:
    """Write errors.md, precision_recall.png and stages.jpg to WORK/analysis."""
    saved, directory = open_detector(model), Path(config.work_dir) / "analysis"
    classes, results, panels = saved.metadata["classes"], [], {}
    with open_test_runner(config, saved) as runner:
        for sample in iterate_predictions(runner, build_test_dataloader(runner, split)):
            results.append(collect_boxes(sample.to_dict(), len(classes)))
            if str(sample.img_id) in ids if ids else len(results) <= 4:
                panels[str(sample.img_id)] = draw_panels(sample, classes)
    rows = [[classes[k], *rates.values()] for k, rates in compute_error_rates(results).items()]
    if not rows:
        raise InputError("This split has no ground-truth boxes to analyze. Choose another.")
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0).tolist()])
    table = format_markdown_table(["top box, % of images", *ERROR_TYPES], rows)
    write_atomically(directory / "errors.md", table + "\n")
    curves = compute_voc_curves(results, "area").items()
    named = {classes[label]: (curve["precision"], curve["recall"]) for label, curve in curves}
    write_atomically(directory / "precision_recall.png", plot_precision_recall(named))
    if missing := [img_id for img_id in ids or [] if img_id not in panels]:
        raise InputError(
            f"--images {missing[0]}: no such id in this split. Check --split, --limit."
        )
    save_panels(directory / "stages.jpg", list(panels.values()))
    return f"{table}\n\nThe table and figures are in {directory}"


def measure_proposal_recall(config: Config) -> str:
    """Return a table of the fraction of the test split's objects that its proposals cover."""
    dataset = build_dataset(config)
    if not getattr(dataset, "proposals", None):
        raise InputError("This config has no proposals. Set test_dataloader.dataset.proposals.")
    best_ious, counts = [], []
    for info in dataset.list_data_infos():
        proposals = tensor(
            dataset.proposals(Path(info["img_path"])) * (info["ori_shape"][::-1] * 2)
        )
        boxes = tensor([item["bbox"] for item in info["instances"] if not item["ignore_flag"]])
        best_ious += bbox_overlaps(boxes.view(-1, 4), proposals).numpy().max(1, initial=0).tolist()
        counts.append(len(proposals))
    recalls = {
        f"recall at IoU {iou}": 100 * np.mean(np.array(best_ious) >= iou) for iou in (0.5, 0.7)
    }
    row = [dataset.description, round(np.mean(counts)), *recalls.values()]
    return format_markdown_table(["data", "boxes per image", *recalls], [row])
