"""WCCN's stage 3: multiple instance learning over the candidate boxes."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import box_iou

from wsod_fss.annotations.label_values import UNKNOWN
from wsod_fss.errors import InputError
from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.models.losses.tag_losses import (
    compute_binary_tag_loss,
    compute_softmax_tag_loss,
    compute_tag_weights,
)
from wsod_fss.models.task_modules.instances import concatenate_boxes, convert_to_rois
from wsod_fss.registry import MODELS

EMPTY_BAG_SCORE = -1e4


def compute_bag_scores(instance_scores: Tensor, img_indices: Tensor, batch_size: int) -> Tensor:
    """Max-pool over each image's boxes: (N, C) -> (B, C)."""
    bags = instance_scores.new_full((batch_size, instance_scores.shape[1]), EMPTY_BAG_SCORE)
    indices = img_indices[:, None].expand_as(instance_scores)
    return bags.scatter_reduce(0, indices, instance_scores, "amax")


@MODELS.register_module()
class MILHead(BaseModule):
    """Classifies candidate boxes; an image's score for a class is that of its best box.

    Args:
        loss_type: "softmax" is the paper's. "sigmoid" also learns from images without a tag and
            from a single class, and its scores are comparable between images.
        instance_weight: of a further loss, which regresses each box's IoU with a pseudo instance.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        roi_extractor: dict,
        loss_type: str = "softmax",
        instance_weight: float = 0.0,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if loss_type not in ("softmax", "sigmoid"):
            raise InputError(f'mil_head.loss_type is "{loss_type}". Use "softmax" or "sigmoid".')
        # A softmax over one class is constant.
        self.uses_softmax = loss_type == "softmax" and num_classes > 1
        self.instance_weight = instance_weight
        self.roi_extractor = MODELS.build({**roi_extractor, "in_channels": in_channels})
        self.classifier = nn.Linear(self.roi_extractor.hidden_channels, num_classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.constant_(self.classifier.bias, -2.0)

    def forward(self, features: PaddedFeatures, candidates: InstanceData) -> Tensor:
        """f in the paper: (N, C) logits."""
        return self.classifier(self.roi_extractor(features, convert_to_rois(candidates))).float()

    def predict(self, features: PaddedFeatures, candidates: InstanceData) -> Tensor:
        """(N,): the probability of each candidate's own label."""
        logits = self(features, candidates)
        scores = logits.softmax(dim=1) if self.uses_softmax else logits.sigmoid()
        return scores.gather(1, candidates.labels[:, None])[:, 0]

    def loss(
        self,
        features: PaddedFeatures,
        candidates: InstanceData,
        tags: Tensor,
        targets: Sequence[InstanceData] | None,
    ) -> dict[str, Tensor]:
        """Return `loss_mil` and, given `targets` and an `instance_weight`, `loss_instance`."""
        logits = self(features, candidates)
        bags = compute_bag_scores(logits, candidates.img_indices, len(tags))
        tag_loss = compute_softmax_tag_loss if self.uses_softmax else compute_binary_tag_loss
        losses = {"loss_mil": tag_loss(bags, tags.masked_fill(bags == EMPTY_BAG_SCORE, UNKNOWN))}
        if self.instance_weight and targets:
            weights = compute_tag_weights(tags)[candidates.img_indices]
            soft_labels = self._compute_soft_labels(targets, candidates, tags.shape[1])
            total = F.binary_cross_entropy_with_logits(
                logits, soft_labels, weights, reduction="sum"
            )
            losses["loss_instance"] = self.instance_weight * total / max(len(logits), 1)
        return losses

    @staticmethod
    def _compute_soft_labels(
        targets: Sequence[InstanceData], candidates: InstanceData, num_classes: int
    ) -> Tensor:
        """(N, C): from 0 at an IoU of 0.25 with a pseudo instance, to 1 at 0.75."""
        parts = [(i, item.bboxes, item.labels, item.bboxes[:, 0]) for i, item in enumerate(targets)]
        joined = concatenate_boxes(parts).to(candidates.bboxes.device)
        same_image = candidates.img_indices[:, None] == joined.img_indices
        ious = box_iou(candidates.bboxes, joined.bboxes) * same_image
        best = ious.new_zeros(len(ious), num_classes)
        best = best.scatter_reduce(1, joined.labels.expand_as(ious), ious, "amax")
        return (2 * best - 0.5).clamp(0, 1)
