"""The exchange: nearest-neighbor matching between query and support tokens, both ways."""

import torch
from torch import Tensor, nn

from wsod_fss.models.layers.tokens import SupportTokens
from wsod_fss.registry import MODELS


@MODELS.register_module()
class LabelExchange(nn.Module):
    """Computes `maps_per_level` matching maps; `temperature` is that of the support's votes."""

    maps_per_level = 6

    def __init__(self, temperature: float = 0.07) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, query: Tensor, support: SupportTokens) -> Tensor:
        """(B, L, N, D) -> (B, maps_per_level * L, N)."""
        shape = support.foreground.shape[2:4]
        # (B, L, K, samples, N)
        to_foreground, to_background = (
            (samples.flatten(2, 3) @ query.mT).unflatten(2, shape)
            for samples in (support.foreground, support.background)
        )
        nearest_foreground, nearest_background = (
            to_foreground.amax(dim=3).float(),
            to_background.amax(dim=3).float(),
        )
        best, margin = (
            nearest_foreground.mean(dim=2),
            nearest_foreground.amax(2) - nearest_background.amax(2),
        )
        # Each foreground token distributes one vote over the query, scaled by its best match.
        votes = (to_foreground.flatten(2, 3) / self.temperature).softmax(dim=3)
        matches = to_foreground.flatten(2, 3).amax(dim=3)[:, :, None]
        received = votes.mean(dim=2).float() * query.shape[2]
        matched = (matches @ votes)[:, :, 0].float() / (votes.sum(dim=2).float() + 1e-6)
        maps = [best, best - best.amax(2, keepdim=True), nearest_background.mean(dim=2), margin]
        return torch.cat([*maps, (received + 0.1).log() / 8, matched], dim=1)
