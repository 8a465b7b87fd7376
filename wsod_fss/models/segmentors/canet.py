"""CaNet (Zhang et al., 2019), a baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.segmentors.compressing import (
    CompressingSegmentor,
    ContextHead,
    Embedding,
    build_conv_block,
)
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS


def compute_prototype(embeddings: Sequence[Embedding], masks: Sequence[Tensor]) -> Tensor:
    """The mean feature under each mask, averaged over the shots: (batch, channels, 1, 1)."""
    means = []
    for shot, mask in zip(embeddings, masks, strict=True):
        weights = compute_coverage(mask, shot.features.shape[2:])
        total = weights.sum(dim=(2, 3), keepdim=True) + 1e-5
        means.append((shot.features * weights).sum(dim=(2, 3), keepdim=True) / total)
    return torch.stack(means).mean(0)


def concatenate_tiled(features: Tensor, other: Tensor) -> Tensor:
    """Tile `other` to the size of `features`, and concatenate their channels."""
    return torch.cat([features, other.to(features).expand_as(features)], dim=1)


@MODELS.register_module()
class CaNet(CompressingSegmentor):
    """Tile the support's prototype over the query, then improve the mask `iterations` times."""

    def __init__(self, channels: int = 256, iterations: int = 4, **kwargs: Any) -> None:
        super().__init__(channels, **kwargs)
        self.iterations = iterations
        self.compare = build_conv_block(2 * channels, channels)
        self.context = ContextHead(channels, extra_channels=1)

    def encode_support(self, embeddings: Sequence[Embedding], masks: Sequence[Tensor]) -> Tensor:
        """Return the masked average of the shots."""
        return compute_prototype(embeddings, masks)

    def decode_query(self, query: Embedding, support: Tensor) -> MaskPrediction:
        """Compare densely, then iterate."""
        compared = self.compare(concatenate_tiled(query.features, support))
        previous = torch.zeros_like(compared[:, :1])
        rounds = []
        # Two rounds train both cases: an empty and a non-empty previous mask.
        for _ in range(2 if self.training else self.iterations):
            rounds.append(self.context(compared, previous)[1])
            previous = rounds[-1].detach().sigmoid()
        return MaskPrediction(rounds[-1], rounds[:-1])
