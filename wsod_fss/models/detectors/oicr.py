"""OICR (Tang et al., 2017), a baseline."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.models.detectors.wsddn import WSDDN
from wsod_fss.models.losses.tag_losses import is_known
from wsod_fss.registry import MODELS


def assign_seed_labels(
    scores: Tensor, boxes: Tensor, tags: Tensor, iou_threshold: float = 0.5
) -> tuple[Tensor, Tensor]:
    """Label boxes by each present class's top box: (N,) labels, 0 for background, and weights.

    A box that overlaps the top box of an unknown class is ignored instead of being background.
    """
    confidence, best = scores.max(dim=0)
    ious = box_iou(boxes, boxes[best])
    nearest_iou, nearest = ious.masked_fill(tags != PRESENT, -1).max(dim=1)
    is_foreground = nearest_iou >= iou_threshold
    is_ignored = ((ious >= iou_threshold) & ~is_known(tags)).any(dim=1) & ~is_foreground
    return (nearest + 1) * is_foreground, confidence[nearest] * ((nearest_iou >= 0) & ~is_ignored)


@MODELS.register_module()
class OICR(WSDDN):
    """WSDDN, then `refinements` classifiers, each supervised by its predecessor's top boxes."""

    def __init__(self, refinements: int = 3, iou_threshold: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iou_threshold = iou_threshold
        sizes = self.roi_extractor.hidden_channels, self.num_classes + 1
        self.refiners = nn.ModuleList(nn.Linear(*sizes) for _ in range(refinements))

    def compute_image_losses(
        self, roi_features: Tensor, boxes: Tensor, tags: Tensor
    ) -> dict[str, Tensor]:
        """WSDDN's loss, and one cross-entropy for each refinement."""
        losses = super().compute_image_losses(roi_features, boxes, tags)
        scores = self.compute_two_stream_scores(roi_features).detach()
        has_gradient = F.pad(is_known(tags), (1, 0), value=True)
        for step, refiner in enumerate(self.refiners, 1):
            logits = refiner(roi_features).float()
            logits = logits.where(has_gradient, logits.detach())
            labels, weights = assign_seed_labels(scores, boxes, tags, self.iou_threshold)
            entropy = F.cross_entropy(logits, labels, reduction="none")
            losses[f"loss_refine{step}"] = (entropy * weights).mean()
            scores = logits.detach().softmax(dim=1)[:, 1:]
        return losses

    def compute_box_scores(self, roi_features: Tensor) -> Tensor:
        """The mean of the refinements' (N, C) probabilities."""
        scores = [refiner(roi_features).float().softmax(dim=1)[:, 1:] for refiner in self.refiners]
        return torch.stack(scores).mean(0)
