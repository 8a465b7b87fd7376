"""Clustering the boxes that a class's locations predict into a few scored boxes."""

from dataclasses import dataclass

import torch
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

from wsod_fss.models.task_modules.sampling import sample_systematically


@dataclass(frozen=True)
class BoxVoting:
    """Scores a box by its votes' predicted IoU, and by the fraction of it that they fill.

    A box around two objects, or around an isolated location, thus ranks below a single object's.

    Attributes:
        threshold: only locations whose class map exceeds this vote.
        num_votes, max_per_class: the votes sampled from a map, and the boxes returned.
        merge_iou: votes that overlap more are averaged.
        support_iou_threshold: votes that overlap more support each other.
        quality_power, activation_power: exponents of a vote's predicted IoU and map value.
        support_prior: a box supported by this many locations keeps half of its score.
        full_fill_ratio: the fraction of its box that a compact object fills.
        distinct_iou, soft_nms_decay: a box that overlaps a better one by more than the former has
            its score multiplied by the latter.
        duplicate_iou: above this overlap, it is removed.
    """

    threshold: float = 0.4
    num_votes: int = 256
    max_per_class: int = 16
    merge_iou: float = 0.5
    support_iou_threshold: float = 0.5
    quality_power: float = 1.0
    activation_power: float = 0.3
    support_prior: float = 2.0
    full_fill_ratio: float = 0.6
    distinct_iou: float = 0.35
    soft_nms_decay: float = 0.0
    duplicate_iou: float = 0.6

    def __call__(self, votes: Tensor, quality: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        """(M, HW, 4), (M, HW), (M, HW) -> boxes (M, max_per_class, 4) and their scores."""
        weights = maps * (maps > self.threshold)
        indices = sample_systematically(weights, self.num_votes)
        votes, quality = votes.take_along_dim(indices[..., None], 1), quality.gather(1, indices)

        kernel = (bbox_overlaps(votes, votes) - self.merge_iou).relu() * quality[:, None] ** 2
        boxes = (kernel + 1e-12) @ votes / (kernel + 1e-12).sum(dim=2, keepdim=True)
        ious = bbox_overlaps(boxes, boxes)
        agreement = ((ious - self.support_iou_threshold) * 5).clamp(0, 1)
        support = agreement.sum(dim=2)
        confidence = (
            quality**self.quality_power * weights.gather(1, indices) ** self.activation_power
        )
        confidence = (agreement @ confidence[..., None])[..., 0] / support.clamp(min=1e-6)
        area = support * weights.sum(dim=1, keepdim=True) / self.num_votes
        fill = area / ((boxes[..., 2:] - boxes[..., :2]).prod(dim=2) + 2) / self.full_fill_ratio
        scores = confidence * fill.clamp(max=1).sqrt() * area / (area + self.support_prior)
        return self._apply_soft_nms(boxes, scores, ious)

    def _apply_soft_nms(self, boxes: Tensor, scores: Tensor, ious: Tensor) -> tuple[Tensor, Tensor]:
        """Greedy, for all maps at once and without leaving the device."""
        kept_boxes, kept_scores = [], []
        for _ in range(self.max_per_class):
            score, index = scores.max(dim=1, keepdim=True)
            iou = ious.take_along_dim(index[..., None], 1)[:, 0]
            decay = self.soft_nms_decay * (iou < self.duplicate_iou)
            scores = scores * torch.where(iou < self.distinct_iou, 1, decay)
            kept_boxes.append(boxes.take_along_dim(index[..., None], 1))
            kept_scores.append(score)
        return torch.cat(kept_boxes, dim=1), torch.cat(kept_scores, dim=1)
