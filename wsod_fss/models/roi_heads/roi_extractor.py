"""A feature vector for each box: RoI pooling, then two fully connected layers."""

from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from wsod_fss.models.backbones.pretrained import read_weights
from wsod_fss.models.layers.padded_features import PaddedFeatures, apply_pointwise
from wsod_fss.registry import MODELS


@MODELS.register_module()
class MatrixRoIPool(nn.Module):
    """Exact area averages over a box's bins, as matrix products. Fast on small feature maps."""

    def __init__(self, output_size: int) -> None:
        super().__init__()
        self.output_size = output_size

    def _compute_bin_weights(self, start: Tensor, end: Tensor, length: int) -> Tensor:
        """(N, output_size, length): the fraction of each bin that each location covers."""
        steps = torch.linspace(0, 1, self.output_size + 1, device=start.device)
        edges = start[:, None] + (end - start)[:, None] * steps
        covered = (edges[..., None] - torch.arange(length, device=start.device)).clamp(0, 1)
        overlap = covered[:, 1:] - covered[:, :-1]
        return overlap / overlap.sum(dim=2, keepdim=True).clamp(min=1e-6)

    def forward(self, features: Sequence[Tensor], rois: Tensor) -> Tensor:
        """[(B, C, H, W)], (N, 5) -> (N, C, output_size, output_size)."""
        batch_size, channels, height, width = features[0].shape
        # The images are stacked vertically into one map.
        y1, y2 = (rois[:, 0] * height + rois[:, side].clamp(0, height) for side in (2, 4))
        rows = self._compute_bin_weights(y1, y2, batch_size * height)
        columns = self._compute_bin_weights(rois[:, 1], rois[:, 3], width)
        stacked = features[0].permute(0, 2, 3, 1).reshape(batch_size * height, width * channels)
        strips = (rows @ stacked).unflatten(2, (width, channels))
        return (columns[:, None] @ strips).permute(0, 3, 1, 2)


@MODELS.register_module()
class RoIFeatureExtractor(BaseModule):
    """Maps RoIs (N, 5) to feature vectors (N, hidden_channels).

    Args:
        pooling: "MatrixRoIPool", or None for RoIAlign through mmdet's extractor.
        reduced_channels: project the features to this many channels before pooling.
        vgg_weights: initialize the two layers from this VGG16's fc6 and fc7.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int = 4096,
        roi_size: int = 7,
        pooling: str | None = None,
        reduced_channels: int | None = None,
        dropout: float = 0.5,
        vgg_weights: str | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        channels = reduced_channels or in_channels
        self.hidden_channels, self.vgg_weights = hidden_channels, vgg_weights
        self.reduce = nn.Linear(in_channels, channels) if reduced_channels else nn.Identity()
        roi_align = {"type": "RoIAlign", "output_size": roi_size, "sampling_ratio": 2}
        extractor = {
            "type": "mmdet.SingleRoIExtractor",
            "roi_layer": roi_align | {"use_torchvision": True},
            "out_channels": channels,
            "featmap_strides": [1],
        }
        self.uses_roi_align = pooling is None
        self.pool = MODELS.build(
            {"type": pooling, "output_size": roi_size} if pooling else extractor
        )
        self.fc1 = nn.Linear(channels * roi_size**2, hidden_channels)
        self.fc2 = nn.Linear(hidden_channels, hidden_channels)
        self.dropout = nn.Dropout(dropout)

    def init_weights(self) -> None:
        """Load `vgg_weights`, then apply `init_cfg`."""
        if self.vgg_weights:
            weights = read_weights(self.vgg_weights)
            for name in ("fc1", "fc2"):
                for part, parameter in getattr(self, name).named_parameters():
                    parameter.data.copy_(weights[f"pre_logits.{name}.{part}"].view_as(parameter))
        super().init_weights()

    def forward(self, features: PaddedFeatures, rois: Tensor) -> Tensor:
        reduced = apply_pointwise(self.reduce, features.levels[-1])
        # torchvision's RoIAlign has no bf16 kernel.
        pooled = self.pool([reduced.float() if self.uses_roi_align else reduced], rois)
        hidden = self.dropout(self.fc1(pooled.flatten(1)).relu())
        return self.dropout(self.fc2(hidden).relu())
