"""The few-shot protocol's mIoU and FB-IoU, in percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from wsod_fss.evaluation.detection import summarize_classes
from wsod_fss.registry import METRICS


def count_confusion(predicted: np.ndarray, gt: np.ndarray) -> list[int]:
    """Count the pixels that are TN, FP, FN and TP. Ignored pixels are left out."""
    counts = []
    for value in (0, 1):
        region = gt == value
        foreground = np.count_nonzero(region & (predicted == 1))
        counts += [np.count_nonzero(region) - foreground, foreground]
    return list(map(int, counts))


def compute_class_ious(labels: np.ndarray, counts: np.ndarray) -> dict[int, float]:
    """Sum intersections and unions over each class's episodes, then divide."""
    intersection, union = (
        np.bincount(labels, counts[:, 3]),
        np.bincount(labels, counts[:, 1:].sum(1)),
    )
    return {int(k): 100 * intersection[k] / union.clip(1)[k] for k in np.unique(labels)}


@METRICS.register_module()
class FewShotMetric(BaseMetric):
    """`mIoU`, its standard error from `num_resamples` bootstrap samples, and `FB-IoU`.

    Episodes whose query lacks the class count only toward `empty_when_absent`. With
    `keep_resamples`, `mIoU_resamples` lists each sample's mIoU. Models that are tested on the same
    episodes get the same samples, so their differences are paired.
    """

    default_prefix = ""

    def __init__(self, num_resamples: int = 1000, keep_resamples: bool = False) -> None:
        super().__init__()
        self.num_resamples, self.keep_resamples = num_resamples, keep_resamples

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            predicted, gt = (sample[key]["data"].numpy() for key in ("pred_sem_seg", "gt_sem_seg"))
            flags = [sample["class_index"], sample["is_class_absent"], not predicted.any()]
            self.results.append(flags + count_confusion(predicted, gt))

    def compute_metrics(self, results: list) -> dict[str, Any]:
        rows = np.array(results, np.int64)
        is_absent = rows[:, 1] == 1
        labels, counts = rows[~is_absent, 0], rows[~is_absent, 3:]
        ious = compute_class_ious(labels, counts)
        metrics = summarize_classes(self.dataset_meta["classes"], ious, "mIoU", "per_class")
        tn, fp, fn, tp = counts.sum(0)
        metrics["FB-IoU"] = float(100 * np.mean([n / max(n + fp + fn, 1) for n in (tn, tp)]))
        draws = np.random.default_rng(0).integers(
            len(labels), size=(self.num_resamples, len(labels))
        )
        means = [np.mean(list(compute_class_ious(labels[i], counts[i]).values())) for i in draws]
        metrics["mIoU_standard_error"] = float(np.std(means))
        if self.keep_resamples:
            metrics["mIoU_resamples"] = list(map(float, means))
        if is_absent.any():
            metrics["empty_when_absent"] = float(100 * rows[is_absent, 2].mean())
        return metrics
