"""The parts that BriNet, CaNet and PGNet have in common."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

from wsod_fss.models.layers.pca import compute_principal_axes
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.base import FewShotSegmentor
from wsod_fss.models.segmentors.structures import FeatureBatch

BATCH_NORM = {"type": "BN"}


def build_conv_block(in_channels: int, channels: int, size: int = 3) -> nn.Module:
    """A convolution, batch norm and ReLU that keep the resolution."""
    block = ConvModule(in_channels, channels, size, padding=size // 2, norm_cfg=BATCH_NORM)
    block.is_init = True  # Otherwise its parent initializes it again, after applying `init_cfg`.
    return block


def compute_log_odds(two_class_logits: Tensor) -> Tensor:
    """(B, 2, h, w) -> (B, 1, h, w)."""
    return two_class_logits[:, 1:] - two_class_logits[:, :1]


@dataclass
class Embedding:
    """`features` is F in the paper, (B, channels, h, w); `detail` is the finest level."""

    features: Tensor
    detail: Tensor


class CompressingSegmentor(FewShotSegmentor):
    """Compresses the backbone's last two levels with one convolution, which refinement adapts.

    Args:
        pca_episodes: if positive, the convolution is 1 x 1 without ReLU, and starts as a PCA
            whitening of this many training queries. Products of its outputs then measure
            similarity from the first step.
    """

    is_calibrated: Tensor

    def __init__(
        self, channels: int = 256, dropout: float = 0.5, pca_episodes: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pca_episodes, size = pca_episodes, 1 if pca_episodes else 3
        in_channels = sum(self.backbone.out_channels[-2:])
        self.compress = nn.Sequential(
            nn.Conv2d(in_channels, channels, size, padding=size - 1, dilation=2),
            nn.Identity() if pca_episodes else nn.ReLU(),
            nn.Dropout2d(dropout),
        )
        if pca_episodes:
            self.register_buffer("is_calibrated", torch.zeros(()))

    @torch.no_grad()
    def calibrate(
        self, load_batch: Callable[[int], dict], num_samples: int, stride: int = 13
    ) -> None:
        """Initialize the convolution once, from every `stride`-th location of the queries."""
        if not self.pca_episodes or self.is_calibrated:
            return
        batches = map(load_batch, range(min(self.pca_episodes, num_samples)))
        maps = (self._concatenate(self.extract_episodes(x["inputs"])[0]) for x in batches)
        samples = torch.cat([x[0].flatten(1).mT[::stride].float().cpu().clone() for x in maps])
        convolution: Any = self.compress[0]
        variances, axes = compute_principal_axes(samples, convolution.out_channels)
        weight = (axes * variances.rsqrt()).mT
        convolution.weight.copy_(weight[..., None, None])
        convolution.bias.copy_(-weight @ samples.mean(0))
        self.is_calibrated.fill_(1)

    @staticmethod
    def _concatenate(features: FeatureBatch) -> Tensor:
        *finer, last = features.levels[-2:]
        size = features.levels[-2:][0].shape[2:]
        last = last if last.shape[2:] == size else resize(last, size)
        return torch.cat([*finer, last], dim=1)

    def embed(self, features: FeatureBatch) -> Embedding:
        """Concatenate and compress the last two levels."""
        return Embedding(self.compress(self._concatenate(features)), features.levels[0])

    def get_refined_parameters(self) -> Iterable[nn.Parameter]:
        """Online refinement updates the compression convolution."""
        return self.compress.parameters()


class ResidualBlock(nn.Module):
    """x + f(x, extra), where `extra` holds any further input channels."""

    def __init__(self, channels: int, extra_channels: int = 0) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(channels + extra_channels, channels),
            build_conv_block(channels, channels),
        )

    def forward(self, features: Tensor, extra: Tensor | None = None) -> Tensor:
        inputs = features if extra is None else torch.cat([features, extra.to(features)], dim=1)
        return features + self.body(inputs)


class ContextHead(nn.Module):
    """Three residual blocks, then mmseg's ASPP and its 1 x 1 classifier."""

    def __init__(self, channels: int, extra_channels: int = 0) -> None:
        # Here, as mmseg's models take three seconds to import, and the DINOv2 configs need none.
        from mmseg.models.decode_heads import ASPPHead

        super().__init__()
        self.first = ResidualBlock(channels, extra_channels)
        self.blocks = nn.Sequential(ResidualBlock(channels), ResidualBlock(channels))
        warnings.filterwarnings("ignore", "``build_loss``")  # mmseg warns of its own call.
        self.aspp = ASPPHead(
            dilations=(1, 6, 12, 18),
            in_channels=channels,
            channels=channels,
            num_classes=2,
            out_channels=2,
            norm_cfg=BATCH_NORM,
            loss_decode={"type": "mmseg.CrossEntropyLoss", "avg_non_ignore": True},
        )
        # DeepLabv3+ projects the branches with a 1 x 1 convolution; mmseg's is 3 x 3.
        self.aspp.bottleneck = build_conv_block(5 * channels, channels, size=1)
        # No batch norm on one value per image, so that a batch of one can train.
        self.aspp.image_pool[1] = ConvModule(channels, channels, 1)

    def forward(self, features: Tensor, extra: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features after ASPP, and the log-odds read from them."""
        context = self.aspp._forward_feature([self.blocks(self.first(features, extra))])
        return context, compute_log_odds(self.aspp.cls_seg(context))
