"""Normalizing frozen features by the statistics of the training images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.registry import MODELS


@MODELS.register_module()
class WhiteningNeck(nn.Module):
    """Standardizes and joins the levels, and projects them onto their principal components.

    In a narrow domain all features are alike; this leaves what varies within it.

    Args:
        shrinkage: a component is divided by the root of its variance plus this multiple of the
            mean variance, so that the weakest are not amplified.
    """

    mean: Tensor
    projection: Tensor
    scales: Tensor

    def __init__(
        self, level_channels: Sequence[int], channels: int = 256, shrinkage: float = 1.0
    ) -> None:
        super().__init__()
        in_channels = sum(level_channels)
        self.out_channels, self.shrinkage = min(channels, in_channels), shrinkage
        self.register_buffer("mean", torch.zeros(in_channels))
        self.register_buffer("projection", torch.eye(in_channels, self.out_channels))
        self.register_buffer("scales", torch.zeros(self.out_channels))

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has run, on this instance or before it was saved."""
        return bool(self.scales.any())

    def fit(self, tokens: Tensor) -> None:
        """Estimate the projection from (N, in_channels) features; `scales` are its divisors."""
        tokens = tokens.cpu().float()
        mean, std = tokens.mean(dim=0), tokens.std(dim=0).clamp(min=1e-4)
        standardized = (tokens - mean) / std
        covariance = standardized.T @ standardized / len(tokens)
        variances, vectors = (x.flip(-1) for x in torch.linalg.eigh(covariance.double()))
        variances, vectors = variances[: self.out_channels], vectors[:, : self.out_channels]
        scales = (variances + self.shrinkage * variances.mean()).clamp(min=1e-6).sqrt()
        self.mean.copy_(mean)
        self.scales.copy_(scales)
        self.projection.copy_(vectors / std[:, None] / scales)

    def forward(self, features: PaddedFeatures) -> PaddedFeatures:
        """Return features with one level of `out_channels`."""
        sizes = [level.shape[1] for level in features.levels]
        projected = -self.mean @ self.projection
        for level, block in zip(features.levels, self.projection.split(sizes), strict=True):
            projected = level.permute(0, 2, 3, 1) @ block + projected
        return replace(features, levels=[projected.permute(0, 3, 1, 2) * features.valid_mask])
