"""The mIoU of WCCN's segmentation stage, in percent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.registry import METRICS
from wsod_fss.results import compute_label_map


@METRICS.register_module()
class WeakMaskMetric(BaseMetric):
    """`mask_mIoU`: VOC's mIoU, background included, over the images with a ground-truth mask."""

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        count = len(self.dataset_meta["classes"]) + 1
        for sample in data_samples:
            confusion = None
            if "gt_label_map" in sample and "segmentation" in sample["pred_class_maps"]:
                gt = sample["gt_label_map"].numpy()
                predicted = compute_label_map(
                    sample["pred_class_maps"]["segmentation"].numpy(), gt.shape
                )
                pairs = (count * gt.astype(np.int64) + predicted)[gt != IGNORE_INDEX]
                confusion = np.bincount(pairs, minlength=count**2).reshape(count, count)
            self.results.append(confusion)

    def compute_metrics(self, results: list) -> dict[str, Any]:
        matrices = [confusion for confusion in results if confusion is not None]
        if not matrices:
            return {}
        confusion = np.sum(matrices, axis=0)
        union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
        return {
            "mask_mIoU": float(100 * np.mean(confusion.diagonal()[union > 0] / union[union > 0]))
        }
