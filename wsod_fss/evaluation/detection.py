"""Detection metrics, in percent."""

import contextlib
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from wsod_fss.annotations.coco import open_coco
from wsod_fss.annotations.label_values import ABSENT, PRESENT
from wsod_fss.annotations.voc import write_result_files
from wsod_fss.errors import InputError
from wsod_fss.evaluation.localization import MATCH_IOU_THRESHOLD, compute_error_rates
from wsod_fss.registry import METRICS


def collect_boxes(sample: dict, num_classes: int) -> dict[str, Any]:
    """One image's ground truth, and its (N, 5) `detections` per class, as `eval_map` takes them."""
    predicted = {key: value.cpu().numpy() for key, value in sample["pred_instances"].items()}
    rows = np.c_[predicted["bboxes"], predicted["scores"]]
    result = {"img_id": sample["img_id"]}
    result["detections"] = [rows[predicted["labels"] == label] for label in range(num_classes)]
    for name, suffix in [("gt_instances", ""), ("ignored_instances", "_ignore")]:
        instances = sample.get(name, {})
        boxes = np.asarray(instances.get("bboxes", []), np.float32)
        result[f"bboxes{suffix}"] = boxes.reshape(-1, 4)
        result[f"labels{suffix}"] = np.asarray(instances.get("labels", []), np.int64)
    return result


def compute_voc_curves(
    results: Sequence[dict], eval_mode: str, num_resamples: int = 0
) -> dict[int, dict]:
    """Return `ap`, `precision` and `recall` of each class that has a non-difficult object.

    `ap_resamples` lists the AP on each seeded bootstrap sample of the images; it is NaN on one
    without the class.
    """
    # The steps of mmdet's `eval_map`, without its process pool. Importing them takes seconds.
    from mmdet.evaluation.functional.mean_ap import average_precision, get_cls_results, tpfp_default

    detections, count = [result["detections"] for result in results], len(results)
    curves: dict[int, dict] = {}
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), num_resamples)
    for label in np.unique(np.concatenate([result["labels"] for result in results])).tolist():
        rows, *gt_bboxes = get_cls_results(detections, results, label)
        matches = map(partial(tpfp_default, iou_thr=MATCH_IOU_THRESHOLD), rows, *gt_bboxes)
        flags = np.hstack(list(map(np.vstack, matches))).astype(np.float64)
        order = np.argsort(-np.concatenate(rows)[:, 4], kind="stable")
        # A match with a difficult object is neither a true nor a false positive.
        order = order[flags[:, order].any(axis=0)]
        img_indices = np.repeat(range(count), list(map(len, rows)))[order]
        gt_counts, samples = np.array(list(map(len, gt_bboxes[0]))), []
        for image_weights in (np.ones(count), *draws):
            weights, num_gts = image_weights[img_indices], image_weights @ gt_counts
            true_positives = (weights * flags[0, order]).cumsum()
            recall = true_positives / max(num_gts, 1)
            precision = true_positives / weights.cumsum().clip(1)
            samples.append(average_precision(recall, precision, eval_mode) if num_gts else np.nan)
            curves.setdefault(label, {"ap": samples[0], "precision": precision, "recall": recall})
        curves[label]["ap_resamples"] = samples[1:]
    return curves


def summarize_classes(
    classes: Sequence[str], values: dict[int, float], mean_key: str, per_class_key: str
) -> dict[str, Any]:
    """Return the mean of `values`, and the values by class name; nothing if there are none."""
    named = {classes[label]: float(value) for label, value in values.items()}
    return {mean_key: float(np.mean(list(named.values()))), per_class_key: named} if named else {}


class BoxMetric(BaseMetric):
    """Collects each image's `collect_boxes`."""

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        num_classes = len(self.dataset_meta["classes"])
        self.results += [collect_boxes(sample, num_classes) for sample in data_samples]


@METRICS.register_module()
class VocBoxMetric(BoxMetric):
    """VOC's `mAP`. Unlike mmdet's `VOCMetric`, it takes boxes as continuous, as they are here.

    Args:
        rule: the year whose AP to use (default: the dataset's): 11 points before 2010.
        result_folder: a directory for the files that VOC's evaluation server takes.
        keep_resamples: add `mAP_resamples`, the mAP on `num_resamples` bootstrap samples of the
            images, and `mAP_standard_error`. Models that are tested on the same images get the
            same samples, so their differences are paired.
    """

    def __init__(
        self,
        rule: int | None = None,
        result_folder: str | None = None,
        num_resamples: int = 200,
        keep_resamples: bool = False,
    ) -> None:
        super().__init__()
        self.num_resamples = num_resamples if keep_resamples else 0
        self.rule, self.result_directory = rule, result_folder

    def compute_metrics(self, results: list) -> dict[str, Any]:
        meta = self.dataset_meta
        if self.result_directory:
            ids, detections = [result["img_id"] for result in results], []
            for per_class in (result["detections"] for result in results):
                rows = np.concatenate(per_class)
                labels = np.repeat(range(len(per_class)), list(map(len, per_class)))
                detections.append((rows[:, :4], rows[:, 4], labels))
            split = meta.get("split", "test")
            write_result_files(Path(self.result_directory), split, meta["classes"], ids, detections)
        eval_mode = "11points" if (self.rule or meta.get("year", 2012)) < 2010 else "area"
        curves = compute_voc_curves(results, eval_mode, self.num_resamples)
        aps = {label: 100 * curve["ap"] for label, curve in curves.items()}
        metrics = summarize_classes(meta["classes"], aps, "mAP", "per_class")
        if self.num_resamples and curves:
            means = 100 * np.nanmean([curve["ap_resamples"] for curve in curves.values()], axis=0)
            metrics |= {"mAP_standard_error": float(means.std()), "mAP_resamples": means.tolist()}
        return metrics


@METRICS.register_module()
class CorLocMetric(BoxMetric):
    """`CorLoc`: how often a class's top box is correct, over all images that contain the class."""

    def compute_metrics(self, results: list) -> dict[str, Any]:
        values = {label: rates["correct"] for label, rates in compute_error_rates(results).items()}
        return summarize_classes(self.dataset_meta["classes"], values, "CorLoc", "per_class_CorLoc")


@METRICS.register_module()
class CocoBoxMetric(BoxMetric):
    """pycocotools' AP: `mAP` over IoU 0.5 to 0.95, and `mAP_50`."""

    def compute_metrics(self, results: list) -> dict[str, Any]:
        from pycocotools.cocoeval import COCOeval

        if "ann_file" not in self.dataset_meta:
            raise InputError("CocoBoxMetric needs the dataset CocoTags. Use VocBoxMetric.")
        gt = open_coco(Path(self.dataset_meta["ann_file"]))
        gt.dataset.setdefault("info", {})
        rows = [
            [result["img_id"], x1, y1, x2 - x1, y2 - y1, score, category]
            for result in results
            for category, detections in zip(sorted(gt.cats), result["detections"], strict=True)
            for x1, y1, x2, y2, score in detections
        ]
        if not rows:
            return {"mAP": 0.0, "mAP_50": 0.0, "per_class": {}}
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(gt, gt.loadRes(np.array(rows, np.float64)), "bbox")
            evaluation.params.imgIds = [result["img_id"] for result in results]
            evaluation.evaluate()
            evaluation.accumulate()
        precision = 100 * evaluation.eval["precision"][..., 0, -1]  # (IoU, recall, class)
        labels = np.flatnonzero(precision[0, 0] >= 0).tolist()
        aps = {label: precision[..., label].mean() for label in labels}
        metrics = summarize_classes(self.dataset_meta["classes"], aps, "mAP", "per_class")
        return metrics | {"mAP_50": float(precision[0][:, labels].mean())} if labels else {}


@METRICS.register_module()
class TagMetric(BaseMetric):
    """`classification_mAP` of the tag scores. It needs no boxes, and says nothing about them."""

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        keys = ("gt_tags", "pred_tag_scores")
        self.results += [[sample[key].cpu().numpy() for key in keys] for sample in data_samples]

    def compute_metrics(self, results: list) -> dict[str, Any]:
        aps = []
        for tags, scores in np.array(results).T:
            ranked = tags[np.argsort(-scores, kind="stable")]
            ranks = 1 + np.flatnonzero(ranked[np.isin(ranked, (PRESENT, ABSENT))] == PRESENT)
            if len(ranks):
                aps.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
        return {"classification_mAP": float(100 * np.mean(aps))} if aps else {}
