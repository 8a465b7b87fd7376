"""Candidate boxes from the features: every location regresses the box of its object."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_overlaps
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from wsod_fss.models.dense_heads.box_voting import BoxVoting
from wsod_fss.models.layers.padded_features import (
    PaddedFeatures,
    compute_location_centers,
    stack_padded,
)
from wsod_fss.registry import MODELS


class BoxRegressor(nn.Module):
    """Predicts a box (B, H, W, 4) and the logit of its IoU (B, H, W) at each location.

    It is class-agnostic, so classes with good pseudo boxes correct the others.
    """

    def __init__(self, level_channels: Sequence[int], width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(channels, width) for channels in level_channels)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, 1, step, step) for step in dilations)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(dilations) + 1))
        self.output = nn.Linear(width, 5)

    def forward(self, features: PaddedFeatures) -> tuple[Tensor, Tensor]:
        valid = features.valid_mask.permute(0, 2, 3, 1)
        levels = zip(self.project, features.levels, strict=True)
        hidden = sum(project(level.permute(0, 2, 3, 1)) for project, level in levels)
        for conv, norm in zip(self.convs, self.norms, strict=False):
            activated = (F.gelu(norm(hidden)) * valid).permute(0, 3, 1, 2)
            hidden = hidden + conv(activated).permute(0, 2, 3, 1)
        output = self.output(F.gelu(self.norms[-1](hidden))).float()
        distances = (output[..., :4] + 1.3).clamp(max=4.5).exp()
        centers = compute_location_centers(output.shape[1], output.shape[2], output.device)
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
        return boxes, output[..., 4]


def vote_for_pairs(
    voting: BoxVoting, votes: Tensor, quality: Tensor, maps: Tensor, pairs: Tensor
) -> InstanceData:
    """Cluster (B, H, W, 4) `votes` in the map of each (image, class) row of `pairs`."""
    img_indices, labels = pairs.to(maps.device).unbind(1)
    with torch.no_grad(), torch.autocast(maps.device.type, enabled=False):
        boxes, scores = voting(
            votes[img_indices].flatten(1, 2),
            quality[img_indices].flatten(1).sigmoid(),
            maps[img_indices, labels].flatten(1),
        )
    return InstanceData(
        img_indices=img_indices[:, None].expand_as(scores).flatten(),
        bboxes=boxes.flatten(0, 1),
        labels=labels[:, None].expand_as(scores).flatten(),
        scores=scores.flatten(),
    )


@MODELS.register_module()
class VotingProposalHead(BaseModule):
    """A `BoxRegressor` and `BoxVoting`, with the interface of `CAMProposalGenerator`.

    Args:
        size_balance: 0 weights all locations equally in the loss, and 1 all instances.
        voting: fields of `BoxVoting`. Training steps use a quarter of its votes and boxes.
        test_voting: fields that differ in `predict`. With a trained regressor, stricter
            thresholds separate more objects.
    """

    def __init__(
        self,
        level_channels: Sequence[int],
        hidden_channels: int = 96,
        dilations: Sequence[int] = (1, 2, 4),
        size_balance: float = 0.8,
        voting: dict | None = None,
        test_voting: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.regressor = BoxRegressor(level_channels, hidden_channels, dilations)
        self.size_balance, self.voting = size_balance, BoxVoting(**voting or {})
        self.test_voting = replace(self.voting, **test_voting or {})

    def forward(
        self,
        features: PaddedFeatures,
        maps: Tensor,
        pairs: Tensor,
        proposals: Sequence[Tensor],
        targets: Sequence[InstanceData] | None = None,
    ) -> tuple[InstanceData, dict[str, Tensor]]:
        """Return the training candidates and, given `targets`, the regressor's losses."""
        votes, quality = self.regressor(features)
        voting = self.voting
        if self.training:
            num_votes, max_per_class = voting.num_votes // 4, voting.max_per_class // 4
            voting = replace(voting, num_votes=num_votes, max_per_class=max_per_class)
        candidates = vote_for_pairs(voting, votes, quality, maps, pairs)
        return candidates, self.loss_by_feat(votes, quality, targets) if targets else {}

    def predict(
        self, features: PaddedFeatures, maps: Tensor, pairs: Tensor, proposals: Sequence[Tensor]
    ) -> InstanceData:
        """Return `max_per_class` boxes for each (image, class) row of `pairs`."""
        votes, quality = self.regressor(features)
        return vote_for_pairs(self.test_voting, votes, quality, maps, pairs)

    def loss_by_feat(
        self, votes: Tensor, quality: Tensor, targets: Sequence[InstanceData]
    ) -> dict[str, Tensor]:
        """GIoU and IoU-prediction losses at the locations inside the targets' `masks`."""
        rows = stack_padded(list(map(self._get_dense_targets, targets))).flatten(0, 2)
        positive_indices = rows[:, 4].nonzero()[:, 0]
        rows, positive_indices = (
            x.to(votes.device) for x in (rows[positive_indices], positive_indices)
        )
        votes, quality = votes.flatten(0, 2)[positive_indices], quality.flatten()[positive_indices]
        boxes, weights = rows[:, :4], rows[:, 4] / rows[:, 4].sum()
        iou = bbox_overlaps(votes.detach(), boxes, is_aligned=True)
        box_losses = 2 * (1 - bbox_overlaps(votes, boxes, "giou", is_aligned=True))
        return {
            "loss_box": (box_losses * weights).sum(),
            "loss_iou": F.binary_cross_entropy_with_logits(quality, iou, weights, reduction="sum"),
        }

    def _get_dense_targets(self, instances: InstanceData) -> Tensor:
        """(h, w, 5): each location's box and weight; zeros outside the instances."""
        masks = instances.masks
        weights = masks.sum(dim=(1, 2)).clamp(min=1)[:, None] ** -self.size_balance
        table = F.pad(torch.cat([instances.bboxes, weights], dim=1), (0, 0, 1, 0))
        return table[(masks * torch.arange(1, len(masks) + 1)[:, None, None]).sum(dim=0)]
