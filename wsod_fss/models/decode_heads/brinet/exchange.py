"""The information exchange module (Eq. 1 to 3)."""

from dataclasses import dataclass

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from wsod_fss.registry import MODELS


@dataclass
class ExchangeSupport:
    """The support's side of the exchange. Shots follow each other along the batch.

    `weights` is each position's weight in the means over a shot, (shots * B, 1, h, w) or 1.
    """

    masked: Tensor
    weights: Tensor | int
    summary: Tensor
    gate: Tensor


@MODELS.register_module()
class InformationExchange(BaseModule):
    """Eq. 2 has no softmax, so sum_j (phi_i . psi_j) g_j = phi_i . (sum_j psi_j g_j).

    That needs no positions x positions matrix, and the bracket depends on one image alone.
    """

    def __init__(
        self, channels: int, reduction: int = 16, init_cfg: dict | list[dict] | None = None
    ) -> None:
        super().__init__(init_cfg)
        inner = channels // 2
        self.phi, self.psi, self.g = (nn.Conv2d(channels, inner, 1) for _ in range(3))
        self.project = nn.Sequential(nn.Conv2d(inner, channels, 1), nn.BatchNorm2d(channels))
        nn.init.zeros_(self.project[1].weight)  # type: ignore[arg-type]
        squeezed = max(channels // reduction, 4)
        self.excite = nn.Sequential(
            nn.Conv2d(channels, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, channels, 1)
        )

    def summarize(self, features: Tensor, weights: Tensor | int = 1) -> Tensor:
        """The mean over positions j of psi_j g_j^T: (batch, inner, inner)."""
        keys, values = (self.psi(features) * weights).flatten(2), self.g(features).flatten(2)
        return (keys / keys.shape[2]) @ values.mT

    def transform(self, features: Tensor, other_summary: Tensor) -> Tensor:
        """T(features, other) of Eq. 2 and 3."""
        queries = self.phi(features).flatten(2).mT
        gathered = (queries @ other_summary).mT.unflatten(2, features.shape[2:])
        return self.project(gathered) + features

    def compute_channel_gate(self, masked: Tensor, weights: Tensor | int = 1) -> Tensor:
        """C(F_s^m): (batch, channels, 1, 1)."""
        average = (masked * weights).mean((2, 3), keepdim=True)
        peak = masked.amax((2, 3), keepdim=True)
        return torch.sigmoid(self.excite(average) + self.excite(peak))

    def encode_support(
        self, masked: Tensor, shots: int, weights: Tensor | int = 1
    ) -> ExchangeSupport:
        """Compute what does not depend on the query, from (shots * B, channels, h, w)."""
        gate = self.compute_channel_gate(masked, weights).unflatten(0, (shots, -1)).mean(0)
        return ExchangeSupport(masked, weights, self.summarize(masked, weights), gate)

    def forward(self, query: Tensor, support: ExchangeSupport) -> tuple[Tensor, Tensor]:
        """Eq. 1: F'_q, averaged over the shots, and each shot's F'_s."""
        shots = len(support.masked) // len(query)
        # The transform is linear in the summary, so averaging summaries averages its outputs.
        new_query = self.transform(query, support.summary.unflatten(0, (shots, -1)).mean(0))
        new_support = self.transform(support.masked, self.summarize(query).repeat(shots, 1, 1))
        new_support = new_support * support.weights
        return new_query * support.gate, new_support * support.gate.repeat(shots, 1, 1, 1)
