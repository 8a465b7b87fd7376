"""PGNet (Zhang et al., 2019), a baseline."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.layers.resizing import compute_coverage, resize
from wsod_fss.models.segmentors.canet import compute_prototype, concatenate_tiled
from wsod_fss.models.segmentors.compressing import (
    CompressingSegmentor,
    ContextHead,
    Embedding,
    build_conv_block,
)
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS


class GraphAttention(nn.Module):
    """Each query position gathers from the support's foreground, at 1 / `stride` of the size."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.theta, self.phi = (nn.Conv2d(channels, channels // 2, 1) for _ in range(2))
        self.g = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.ReLU())
        self.fuse = build_conv_block(2 * channels, channels, size=1)

    def _downsample(self, features: Tensor) -> Tensor:
        return F.avg_pool2d(features, self.stride, ceil_mode=True)

    def encode_support(
        self, embeddings: Sequence[Embedding], masks: Sequence[Tensor]
    ) -> list[Tensor]:
        """Keys, values and a bias that masks the background, over all shots' positions."""
        shots = []
        for shot, mask in zip(embeddings, masks, strict=True):
            features = self._downsample(shot.features)
            bias = -1e4 * (compute_coverage(mask, features.shape[2:]) == 0)
            shots.append([part.flatten(2) for part in (self.phi(features), self.g(features), bias)])
        return [torch.cat(parts, dim=2) for parts in zip(*shots, strict=True)]

    def forward(self, query: Tensor, support: list[Tensor]) -> Tensor:
        keys, values, bias = support
        small = self._downsample(query)
        affinity = self.theta(small).flatten(2).mT @ keys / keys.shape[1] ** 0.5
        gathered = ((affinity + bias).softmax(-1) @ values.mT).mT.unflatten(2, small.shape[2:])
        return resize(self.fuse(concatenate_tiled(self.g(small), gathered)), query.shape[2:])


@MODELS.register_module()
class PGNet(CompressingSegmentor):
    """Graph attention at full, half and quarter size, with a global branch."""

    def __init__(self, channels: int = 256, **kwargs: Any) -> None:
        super().__init__(channels, **kwargs)
        self.pyramid: Any = nn.ModuleList(GraphAttention(channels, stride) for stride in (1, 2, 4))
        self.compare = build_conv_block(2 * channels, channels, size=1)
        self.context = ContextHead(channels)

    def encode_support(self, embeddings: Sequence[Embedding], masks: Sequence[Tensor]) -> Any:
        """Return the global prototype, and each pyramid level's keys and values."""
        graphs = [level.encode_support(embeddings, masks) for level in self.pyramid]
        return compute_prototype(embeddings, masks), graphs

    def decode_query(self, query: Embedding, support: Any) -> MaskPrediction:
        """Sum the branches, and decode."""
        global_support, graphs = support
        fused = self.compare(concatenate_tiled(query.features, global_support))
        for level, graph in zip(self.pyramid, graphs, strict=True):
            fused = fused + level(query.features, graph)
        return MaskPrediction(self.context(fused)[1])
