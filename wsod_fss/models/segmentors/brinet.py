"""BriNet as its paper describes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.segmentors.compressing import CompressingSegmentor, Embedding
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS


@MODELS.register_module()
class BriNet(CompressingSegmentor):
    """Exchange, correlation, decoder. `exchange=None` leaves the first out.

    Args:
        normalize_by_area: pool the support over its foreground. The paper pools over the whole
            masked map, so a small object gives weak kernels.
    """

    def __init__(
        self,
        exchange: dict | None,
        correlation: dict,
        decoder: dict,
        channels: int = 256,
        normalize_by_area: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(channels, **kwargs)
        self.normalize_by_area = normalize_by_area
        self.exchange: Any = exchange and MODELS.build({**exchange, "channels": channels})
        self.correlation = MODELS.build(correlation)
        self.decoder = MODELS.build(
            {**decoder, "channels": channels, "detail_channels": self.backbone.out_channels[0]}
        )

    def encode_support(self, embeddings: Sequence[Embedding], masks: Sequence[Tensor]) -> Any:
        """Mask the shots' features, and compute the support's side of the exchange."""
        features = torch.cat([shot.features for shot in embeddings])
        coverage = torch.cat([compute_coverage(x, features.shape[2:]) for x in masks]).to(features)
        masked = features * coverage
        weights: Tensor | int = 1
        if self.normalize_by_area:
            weights = (coverage > 0) / (coverage.mean((2, 3), keepdim=True) + 1e-6)
        if self.exchange is None:
            return masked * weights
        return self.exchange.encode_support(masked, len(masks), weights)

    def decode_query(self, query: Embedding, support: Any) -> MaskPrediction:
        """Exchange information, correlate and decode."""
        features = query.features
        if self.exchange is not None:
            features, support = self.exchange(features, support)
        # Normalizing the shots' mean kernel instead would raise every similarity with their number.
        shots = support.split(len(features))
        correlation = torch.stack([self.correlation(features, x) for x in shots]).mean(0)
        return self.decoder(correlation, features, query.detail)
