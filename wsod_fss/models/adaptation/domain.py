"""Detecting a support from outside the head's training domain, and recentering its features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.layers.tokens import stack_levels
from wsod_fss.models.segmentors.structures import FeatureBatch, Shot
from wsod_fss.registry import MODELS


def _compute_means(features: FeatureBatch, skipped_levels: int) -> Tensor:
    """(B, L, D): the mean token of each level that the head reads."""
    return torch.stack([x.float().mean((2, 3)) for x in features.levels[skipped_levels:]], dim=1)


class Recentering(NamedTuple):
    """Moves features of the support's domain to the mean that the head expects.

    Attributes:
        shift: 0 for a support like the head's training images, up to 1 for one unlike them.
        origins: (L, D), the training tokens' means.
        offsets: (L, D), the support's means minus those.
    """

    shift: float
    origins: Tensor
    offsets: Tensor

    def apply(self, features: FeatureBatch) -> FeatureBatch:
        """Subtract `shift` times as much of each offset as an image's own mean contains."""
        if not self.shift:
            return features
        skipped = len(features.levels) - len(self.offsets)
        overlaps = ((_compute_means(features, skipped) - self.origins) * self.offsets).sum(dim=2)
        shares = (overlaps / (self.offsets.square().sum(dim=1) + 1e-9)).clamp(0, 1)
        offsets = (self.shift * shares[..., None] * self.offsets)[..., None, None].unbind(dim=1)
        pairs = zip(features.levels[skipped:], offsets, strict=True)
        levels = [level - offset.to(level.dtype) for level, offset in pairs]
        return FeatureBatch(features.levels[:skipped] + levels, features.images)


@MODELS.register_module()
@dataclass
class DomainShift:
    """In an unfamiliar domain, all tokens share a large component that training never showed.

    The shift is the smaller of two measures of it, each mapped from its range to 0 to 1.

    Attributes:
        similarity_range: of the mean similarity between foreground and background tokens.
        novelty_range: of the mean background token's squared Mahalanobis length per dimension,
            under the training tokens' second moment.
        shrinkage: added to that moment's eigenvalues, relative to their mean.
    """

    similarity_range: tuple[float, float] = (0.27, 0.38)
    novelty_range: tuple[float, float] = (0.55, 0.72)
    shrinkage: float = 0.04

    def measure_view(self, model: Any, view: Shot) -> tuple[float, float]:
        """Return one view's similarity and novelty."""
        levels = model.select_head_levels(view.features).levels
        tokens = model.statistics.center(stack_levels(levels)[0].float())[-1]
        sides = [compute_coverage(view.mask, levels[0].shape[2:], k).flatten() for k in (1, 0)]
        foreground, background = (
            (F.normalize(side**3, 1, 0)[:, None] * tokens).sum(0).cpu().double() for side in sides
        )
        moment = len(background) * model.statistics.moment.cpu().double()
        solved = torch.linalg.solve(moment + self.shrinkage * torch.eye(len(moment)), background)
        return (foreground @ background).item(), (background @ solved).item()

    def measure_shift(self, model: Any, views: Sequence[Shot]) -> Recentering:
        """Return the recentering for these views' domain."""
        similarity, novelty = np.mean([self.measure_view(model, view) for view in views], axis=0)
        pairs = (similarity, self.similarity_range), (novelty, self.novelty_range)
        shift = min(float(np.interp(value, limits, (0, 1))) for value, limits in pairs)
        means = torch.cat([_compute_means(view.features, model.skipped_levels) for view in views])
        origins = model.statistics.mean[:, 0]
        return Recentering(shift, origins, means.mean(dim=0) - origins)
