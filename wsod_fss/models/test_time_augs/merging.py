"""Wrappers that merge a model's predictions over a `TestTimeAug` pipeline's variants."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.model import BaseTTAModel
from mmengine.structures import InstanceData
from mmseg.structures import SegDataSample
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.base import set_mask_prediction
from wsod_fss.registry import MODELS

_FLIP_DIMS = {"horizontal": [-1], "vertical": [-2], "diagonal": [-2, -1]}


def _average_maps(maps: Sequence[Tensor], samples: Sequence[Any]) -> Tensor:
    """Undo each sample's flip, and average the (C, h, w) maps at the first one's size."""
    aligned = [
        item.flip(_FLIP_DIMS[sample.flip_direction]) if sample.get("flip") else item
        for item, sample in zip(maps, samples, strict=True)
    ]
    return torch.cat([resize(item[None], maps[0].shape[1:]) for item in aligned]).mean(0)


@MODELS.register_module()
class WeakDetTTAModel(BaseTTAModel):
    """Averages each box that survives NMS with those of its class that overlap it by `merge_iou`.

    A variant without such a box contributes a score of zero.
    """

    def __init__(self, module: Any, merge_iou: float = 0.55) -> None:
        super().__init__(module)
        self.merge_iou = merge_iou

    def merge_preds(self, data_samples_list: Sequence[Sequence[DetDataSample]]) -> list:
        """Merge each image's variants into its first sample."""
        return list(map(self._merge_variants, data_samples_list))

    def _merge_variants(self, samples: Sequence[DetDataSample]) -> DetDataSample:
        for sample in samples:
            if sample.get("flip"):
                instances = sample.pred_instances
                instances.bboxes = bbox_flip(
                    instances.bboxes, sample.ori_shape, sample.flip_direction
                )
        joined = InstanceData.cat([sample.pred_instances for sample in samples])
        boxes, scores, labels = joined.bboxes, joined.scores, joined.labels
        kept = batched_nms(boxes, scores, labels, self.module.nms_iou)
        is_match = (box_iou(boxes[kept], boxes) > self.merge_iou) & (labels[kept, None] == labels)
        weights = is_match * scores
        merged = InstanceData(
            bboxes=weights @ boxes / weights.sum(1, keepdim=True),
            scores=(weights.sum(1) / len(samples)).clamp(max=1),
            labels=labels[kept],
        )
        first = samples[0]
        first.pred_instances = merged[
            merged.scores.argsort(descending=True)[: self.module.max_boxes]
        ]
        first.pred_tag_scores = torch.stack([sample.pred_tag_scores for sample in samples]).mean(0)
        first.pred_class_maps = {
            name: _average_maps([sample.pred_class_maps[name] for sample in samples], samples)
            for name in first.pred_class_maps
        }
        return first


@MODELS.register_module()
class FewShotTTAModel(BaseTTAModel):
    """Averages the variants' foreground probabilities."""

    def merge_preds(self, data_samples_list: Sequence[Sequence[SegDataSample]]) -> list:
        """Merge each episode's variants into its first sample."""
        for samples in data_samples_list:
            scores = _average_maps([item.seg_logits.data.sigmoid() for item in samples], samples)
            presence = torch.stack([sample.pred_presence for sample in samples]).mean(0)
            set_mask_prediction(samples[0], scores, presence)
        return [samples[0] for samples in data_samples_list]
