"""WCCN's stages 2 and 3, supervised by instances: mined from tags, or annotated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_overlaps
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from wsod_fss.models.dense_heads.box_voting import BoxVoting
from wsod_fss.models.dense_heads.location_head import DenseClassifier
from wsod_fss.models.dense_heads.voting_head import vote_for_pairs
from wsod_fss.models.layers.padded_features import PaddedFeatures, compute_location_centers
from wsod_fss.models.task_modules.dense_targets import DenseTargets
from wsod_fss.registry import MODELS


@MODELS.register_module()
class SigmoidMaskHead(DenseClassifier):
    """Predicts (B, C, H, W) logits of the instances' masks, independently for each class."""

    def __init__(self, in_channels: int, num_classes: int, init_cfg: dict | None = None) -> None:
        super().__init__(in_channels, num_classes, init_cfg=init_cfg)
        nn.init.constant_(self.classifier.bias, -3.0)

    @staticmethod
    def compute_masks(logits: Tensor, allowed: Tensor | None = None) -> Tensor:
        """(B, C, H, W) probabilities. Classes do not compete, so `allowed` has no effect."""
        return logits.detach().sigmoid()


def compute_extents(foreground: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Measure how far a (B, H, W) soft mask extends from each location, in four directions.

    Returns (B, H, W, 4 * len(sigmas) + 4) log distances: the root mean square in a Gaussian window
    of each sigma, then the length of the uninterrupted run.
    """
    positions = [torch.arange(side, device=foreground.device) for side in foreground.shape[1:]]
    dy, dx = ((x[None] - x[:, None]).float() for x in positions)
    extents = []
    for sigma in sigmas:
        ky, kx = ((-0.5 * (offsets / sigma) ** 2).exp() for offsets in (dy, dx))
        rows, columns = ky @ foreground, foreground @ kx
        moments = [rows @ ((sign * dx).relu() ** 2 * kx).T for sign in (1, -1)]
        moments += [((sign * dy).relu() ** 2 * ky) @ columns for sign in (1, -1)]
        mass = rows @ kx + 0.1
        extents += [0.5 * (moment / mass + 0.2).log() for moment in moments]
    for is_vertical, offsets in [(False, dx), (True, dy)]:
        lines = foreground.mT if is_vertical else foreground
        gaps = 2 * (1 - F.max_pool2d(lines[:, None], (3, 1), 1, (1, 0))[:, 0]).cumsum(dim=2)
        # The lower bound avoids subnormal numbers, on which a CPU is slow.
        survival = (-(gaps[..., None] - gaps[..., None, :]).abs()).clamp(min=-20).exp()
        runs = [(survival * (sign * offsets >= 0)).sum(dim=3).log() for sign in (1, -1)]
        extents += [run.mT if is_vertical else run for run in runs]
    return torch.stack(extents, dim=3) - 0.7


@MODELS.register_module()
class ExtentVotingHead(BaseModule):
    """Every location predicts its object's box, that box's IoU, and corrected class logits.

    Besides the features it reads the extents of stage 2's masks, so a few instances are enough to
    learn boxes of any size.

    Args:
        sigmas: of `compute_extents`, in feature locations.
        feature_gain: scales the features' projection relative to that of the extents.
        dropout: the fraction of an image's feature channels that a training step zeroes.
        voting: fields of `BoxVoting`.
    """

    def __init__(
        self,
        level_channels: Sequence[int],
        num_classes: int,
        hidden_channels: int = 64,
        dilations: Sequence[int] = (1, 3, 6),
        sigmas: Sequence[float] = (2, 4, 8, 24),
        feature_gain: float = 0.3,
        dropout: float = 0.1,
        voting: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        width, num_extents = hidden_channels, 4 * len(sigmas) + 4
        self.sigmas, self.feature_gain, self.voting = (
            sigmas,
            feature_gain,
            BoxVoting(**voting or {}),
        )
        self.dropout = nn.Dropout2d(dropout)
        self.feature_proj = nn.Linear(level_channels[-1], width)
        self.extent_proj, self.extent_skip = (
            nn.Linear(num_extents, width),
            nn.Linear(num_extents, 4),
        )
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, 1, step, step) for step in dilations)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(dilations) + 1))
        self.regressor, self.classifier = nn.Linear(width, 5), nn.Linear(width, num_classes)
        for layer in (self.extent_skip, self.regressor, self.classifier):
            nn.init.normal_(layer.weight, std=0.005)
            nn.init.zeros_(layer.bias)

    def forward(self, features: PaddedFeatures, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes (B, H, W, 4), IoU logits (B, H, W) and class logits (B, H, W, C).

        `maps` (B, C, H, W) are stage 2's probabilities.
        """
        valid = features.valid_mask.permute(0, 2, 3, 1)
        with torch.autocast(maps.device.type, enabled=False):
            foreground = maps.amax(dim=1) * valid[..., 0]
            foreground = foreground / foreground.amax(dim=(1, 2), keepdim=True).clamp(min=0.3)
            extents = compute_extents((2.5 * (foreground - 0.25)).clamp(0, 1), self.sigmas)
        tokens = self.dropout(features.levels[-1]).permute(0, 2, 3, 1)
        hidden = self.feature_gain * self.feature_proj(tokens) + self.extent_proj(extents)
        for conv, norm in zip(self.convs, self.norms, strict=False):
            activated = (F.gelu(norm(hidden)) * valid).permute(0, 3, 1, 2)
            hidden = hidden + conv(activated).permute(0, 2, 3, 1)
        hidden = F.gelu(self.norms[-1](hidden))
        output = self.regressor(hidden).float()
        distances = (output[..., :4] + self.extent_skip(extents) + 1.3).clamp(max=4.5).exp()
        centers = compute_location_centers(output.shape[1], output.shape[2], output.device)
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)
        logits = self.classifier(hidden).float() + maps.permute(0, 2, 3, 1).logit(1e-5)
        return boxes, output[..., 4], logits

    def loss(
        self, features: PaddedFeatures, maps: Tensor, targets: DenseTargets
    ) -> dict[str, Tensor]:
        """Return the GIoU, IoU-prediction and class losses."""
        votes, quality, logits = self(features, maps)
        is_positive = targets.weights > 0
        votes, boxes, weights = (x[is_positive] for x in (votes, targets.bboxes, targets.weights))
        weights = weights / weights.sum()
        iou = bbox_overlaps(votes.detach(), boxes, is_aligned=True)
        box_losses = 2 * (1 - bbox_overlaps(votes, boxes, "giou", is_aligned=True))
        iou_losses = F.binary_cross_entropy_with_logits(quality[is_positive], iou, reduction="none")
        return {
            "loss_box": (box_losses * weights).sum(),
            "loss_iou": (iou_losses * weights).sum(),
            "loss_class": targets.compute_class_loss(logits),
        }

    def predict(
        self, features: PaddedFeatures, maps: Tensor, pairs: Tensor, proposals: Sequence[Tensor]
    ) -> InstanceData:
        """Return `max_per_class` boxes for each (image, class) row of `pairs`."""
        votes, quality, logits = self(features, maps)
        limits = features.get_box_scale(0).to(votes.device)
        scores = logits.sigmoid().permute(0, 3, 1, 2)
        peaks = scores.amax(dim=(2, 3)).clamp(min=1e-6)
        votes, scores = torch.minimum(votes.relu(), limits), scores / peaks[..., None, None]
        instances = vote_for_pairs(self.voting, votes, quality, scores, pairs)
        instances.scores = instances.scores * peaks[instances.img_indices, instances.labels] ** 2
        return instances
