"""From the correlation to a mask: ASPP, the auxiliary head and a DeepLabv3+ decoder."""

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.compressing import ContextHead, build_conv_block
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS


@MODELS.register_module()
class BriNetDecoder(BaseModule):
    """Decodes the correlation and the query, (B, channels, h, w), at the resolution of `detail`."""

    def __init__(
        self,
        channels: int,
        detail_channels: int,
        skip_channels: int = 48,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.fuse = build_conv_block(2 * channels, channels)
        self.context = ContextHead(channels)
        self.skip = build_conv_block(detail_channels, skip_channels, size=1)
        self.decode = nn.Sequential(
            build_conv_block(channels + skip_channels, channels),
            build_conv_block(channels, channels),
            nn.Conv2d(channels, 1, 1),
        )

    def forward(self, correlation: Tensor, query: Tensor, detail: Tensor) -> MaskPrediction:
        context, auxiliary = self.context(self.fuse(torch.cat([correlation, query], dim=1)))
        features = torch.cat([resize(context, detail.shape[2:]), self.skip(detail)], dim=1)
        return MaskPrediction(self.decode(features), [auxiliary])
