"""From similarity maps to a mask and a presence score."""

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor, nn

from wsod_fss.models.decode_heads.similarity.edges import EdgeUpsampler
from wsod_fss.models.layers.tokens import Grouping, Tokens, compute_prototypes, l2_normalize
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS


class MixingBlock(nn.Module):
    """A residual block that mixes local, affinity-weighted and global context."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.local_conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.affinity_proj, self.global_proj = nn.Linear(width, width), nn.Linear(2 * width, width)
        self.output = nn.Linear(width, width)

    def forward(self, hidden: Tensor, affinity: Tensor, size: tuple[int, int]) -> Tensor:
        """(B, N, width) in and out."""
        normed = self.norm(hidden)
        local = self.local_conv(normed.unflatten(1, size).permute(0, 3, 1, 2)).flatten(2).mT
        pooled = self.global_proj(torch.cat([normed.mean(1, True), normed.amax(1, True)], dim=2))
        return hidden + self.output(F.gelu(local + self.affinity_proj(affinity @ normed) + pooled))


class LinearPresenceHead(nn.Module):
    """A logistic regression on similarity and log area; missing a large object costs more."""

    def __init__(self, area_weight: float) -> None:
        super().__init__()
        self.area_weight = area_weight
        self.slope, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def forward(self, similarity: Tensor, log_area: Tensor) -> Tensor:
        # Centered and scaled, so that both parameters start near their optima.
        evidence = 25 * (similarity - 0.25) + self.area_weight * (log_area + 3)
        return self.slope * evidence + self.bias


@MODELS.register_module()
class AffinityDecoder(BaseModule):
    """Decodes (B, maps, N) in `rounds`; each adds the query's confident tokens as a support.

    Args:
        region_rounds: how often the query's tokens are averaged with similar ones, and compared
            with the support again. A region is more discriminative than a token.
        linear_presence_head: predict presence from the mask's similarity to the support and its
            area alone, which transfers to novel classes better than an MLP on all maps.
        presence_area_weight: the weight of the log area in that head.
    """

    def __init__(
        self,
        maps: int,
        levels: int,
        width: int = 48,
        rounds: int = 2,
        temperatures: tuple[float, float] = (0.1, 0.07),
        region_rounds: int = 0,
        linear_presence_head: bool = False,
        presence_area_weight: float = 0.8,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.temperatures, self.region_rounds = temperatures, region_rounds
        maps += 3 * region_rounds
        self.norm = nn.BatchNorm1d(maps)
        self.stem = nn.Linear(maps, width)
        self.blocks = nn.ModuleList(MixingBlock(width, 1 + i % 2) for i in range(2 * rounds))
        self.readouts = nn.ModuleList(nn.Linear(width, 1) for _ in range(rounds))
        self.feedbacks = nn.ModuleList(nn.Linear(4 * levels, width) for _ in range(rounds))
        summary = 2 * width + maps + levels + 1
        self.presence = (
            LinearPresenceHead(presence_area_weight)
            if linear_presence_head
            else nn.Sequential(nn.Linear(summary, width), nn.GELU(), nn.Linear(width, 1))
        )
        self.upsample = EdgeUpsampler(width)

    def _compute_grouping(self, query: Tokens) -> Grouping:
        # The last level groups by semantics, and an earlier one by appearance.
        grouping = query.normalized[:, -1], query.normalized[:, -3]
        affinities = [
            ((tokens / temperature) @ tokens.mT).softmax(dim=2)
            for tokens, temperature in zip(grouping, self.temperatures, strict=True)
        ]
        averaged, regions = query.normalized[:, 0], []
        for _ in range(self.region_rounds):
            averaged = affinities[0] @ averaged
            regions.append(l2_normalize(averaged))
        return Grouping(affinities, regions)

    def forward(self, maps: Tensor, query: Tokens, prototypes: Tensor) -> MaskPrediction:
        affinities, regions = query.grouping = query.grouping or self._compute_grouping(query)
        for tokens in regions:
            sides = (prototypes[:, 0] @ tokens.mT).float()
            maps = torch.cat([maps, sides, sides[:, :1] - sides[:, :1].amax(2, keepdim=True)], 1)
        maps = self.norm(maps).mT
        hidden, coarse = self.stem(maps), []
        for index, (readout, feedback) in enumerate(
            zip(self.readouts, self.feedbacks, strict=True)
        ):
            for step, affinity in enumerate(affinities):
                hidden = self.blocks[2 * index + step](hidden, affinity, query.shape)
            logits = readout(hidden).float().mT
            coarse.append(logits.unflatten(2, query.shape))
            sides = F.logsigmoid(torch.cat([logits, -logits], dim=1).detach()).mul(2).softmax(dim=2)
            query_prototypes = compute_prototypes(query.normalized, sides)
            to_foreground, to_background = (
                (query_prototypes @ query.normalized.mT).float().unbind(dim=2)
            )
            agreement = (query_prototypes[:, :, 0] * prototypes[:, :, 0]).sum(dim=2)
            cues = [
                to_foreground,
                to_background,
                to_foreground - to_background,
                agreement[..., None].expand_as(to_background),
            ]
            hidden = hidden + feedback(4 * torch.cat(cues, dim=1).mT - 1)

        log_area = logits.detach().sigmoid().mean(dim=2).add(1e-3).log()
        if isinstance(self.presence, LinearPresenceHead):
            presence = self.presence(agreement[:, 0], log_area[:, 0])
        else:
            inside = (sides[:, :1] @ torch.cat([hidden, maps], dim=2))[:, 0]
            summary = [inside, hidden.amax(dim=1), 5 * agreement - 2, log_area / 2]
            presence = self.presence(torch.cat(summary, dim=1))[:, 0].float()
        fine = self.upsample(coarse[-1], hidden.mT.unflatten(2, query.shape), query.images)
        similarity = (
            affinities[0] @ (query.normalized[:, -1] @ prototypes[:, -1, 0, :, None])
        ).float()
        return MaskPrediction(fine, coarse, presence, similarity.mT.unflatten(2, query.shape))
