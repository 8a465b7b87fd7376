"""Joining the levels of a frozen CNN at the finest one's resolution."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wsod_fss.models.layers.pca import compute_principal_axes
from wsod_fss.models.layers.resizing import resize
from wsod_fss.registry import MODELS


class PrincipalProjection(nn.Module):
    """Centers (..., in_channels) features, and rotates them onto their principal axes."""

    weight: Tensor
    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.eye(out_channels, in_channels))
        self.register_buffer("bias", torch.zeros(out_channels))

    def fit(self, samples: Tensor) -> None:
        """Estimate the axes from (N, in_channels), and scale the mean variance to 1."""
        variances, axes = compute_principal_axes(samples, len(self.bias))
        weight = axes.mT * variances.mean().clamp(min=1e-12).rsqrt()
        self.weight.copy_(weight)
        self.bias.copy_(-weight @ samples.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)


@MODELS.register_module()
class LevelProjector(nn.Module):
    """Reduces each level by PCA, and returns two levels: the finest, and all of them joined.

    A CNN's last level recognizes classes, while a finer one follows the objects' boundaries.

    Args:
        channels: the most components to keep of each of the last levels, finest first.
        num_images: the training images that the PCA is estimated from.
    """

    is_fitted: Tensor

    def __init__(
        self, level_channels: Sequence[int], channels: Sequence[int], num_images: int = 400
    ) -> None:
        super().__init__()
        sizes = list(zip(level_channels[::-1], channels[::-1], strict=False))[::-1]
        self.projections = nn.ModuleList(PrincipalProjection(x[0], min(x)) for x in sizes)
        self.out_channels = [min(sizes[0]), sum(map(min, sizes))]
        self.num_images = num_images
        self.register_buffer("is_fitted", torch.zeros(()))

    def _pair_levels(self, levels: Sequence) -> Iterator[tuple[Any, Any]]:
        return zip(self.projections, levels[-len(self.projections) :], strict=True)

    def fit(self, samples: Sequence[Tensor]) -> None:
        """Estimate each level's projection from its (N, C) features."""
        for projection, level in self._pair_levels(samples):
            projection.fit(level)
        self.is_fitted.fill_(1)

    def forward(self, levels: Sequence[Sequence[Tensor] | Tensor]) -> list[Tensor]:
        """`levels[level][image]` is (C, h, w), for images of one shape. Each result is a batch."""
        finest, *coarser = (
            torch.stack([projection(item.permute(1, 2, 0)) for item in level]).permute(0, 3, 1, 2)
            for projection, level in self._pair_levels(levels)
        )
        return [finest, torch.cat([finest, *(resize(x, finest.shape[2:]) for x in coarser)], dim=1)]
