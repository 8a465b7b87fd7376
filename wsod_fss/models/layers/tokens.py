"""Patch tokens as unit vectors. L is the number of levels, N of tokens and D of channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.task_modules.sampling import sample_systematically


class Grouping(NamedTuple):
    """A query's `affinities`, each (B, N, N), and affinity-averaged `regions`, each (B, N, D)."""

    affinities: list[Tensor]
    regions: list[Tensor]


@dataclass
class Tokens:
    """Centered unit vectors (B, L, N, D) on a grid of `shape`.

    The decoder computes `grouping` for a query's first class, and reuses it for the others.
    """

    normalized: Tensor
    shape: tuple[int, int]
    images: Tensor | None
    grouping: Grouping | None = None


class SupportTokens(NamedTuple):
    """Tokens sampled from K shots, each (B, L, K, samples, D)."""

    foreground: Tensor
    background: Tensor


class PatchStatistics(nn.Module):
    """Statistics of the training tokens.

    Attributes:
        mean: (L, 1, D).
        moment: (D, D) second moment, which stands for the background that no support shows.
        whitening: (D, D); it suppresses within-class variation, such as pose.
    """

    mean: Tensor
    moment: Tensor
    whitening: Tensor
    num_samples: Tensor

    def __init__(self, levels: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(levels, 1, channels))
        self.register_buffer("moment", torch.eye(channels) / channels)
        self.register_buffer("whitening", torch.eye(channels))
        self.register_buffer("num_samples", torch.zeros(()))

    def center(self, tokens: Tensor) -> Tensor:
        """Subtract the mean from (..., L, N, D), and normalize."""
        return l2_normalize(tokens - self.mean.to(tokens.dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, L, N, D) -> (B, 1 + L, N, D): the whitened last level, then the centered levels."""
        centered = self.center(tokens)
        whitened = l2_normalize(centered[:, -1:] @ self.whitening).to(centered)
        return torch.cat([whitened, centered], dim=1)


def stack_levels(levels: Sequence[Tensor]) -> Tensor:
    """Each (B, D, h, w) -> (B, L, N, D)."""
    return torch.stack([level.flatten(2).mT for level in levels], dim=1)


def l2_normalize(vectors: Tensor) -> Tensor:
    """Normalize the last dimension. Unlike `F.normalize`, this keeps the dtype under autocast."""
    return vectors * (vectors.norm(dim=-1, keepdim=True) + 1e-6).reciprocal().to(vectors.dtype)


def sample_tokens(tokens: Tokens, mask: Tensor, value: int, count: int) -> Tensor:
    """Sample (B, L, count, D) tokens where `mask` equals `value`; zeros if it never does.

    Tokens on the mask's boundary are down-weighted.
    """
    weights = compute_coverage(mask, tokens.shape, value).flatten(1) ** 3
    rows = zip(tokens.normalized, sample_systematically(weights, count), strict=True)
    sampled = torch.stack([vectors[:, indices] for vectors, indices in rows])
    return sampled * (weights.sum(dim=1) > 0)[:, None, None, None]


def compute_prototypes(tokens: Tensor, weights: Tensor) -> Tensor:
    """Normalized weighted means: (B, L, N, D), (B, P, N) -> (B, L, P, D)."""
    return F.normalize((weights[:, None] @ tokens).float(), dim=3)
