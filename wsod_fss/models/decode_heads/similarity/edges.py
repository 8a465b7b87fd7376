"""Upsampling a mask so that its boundary follows the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.layers.resizing import resize


def compute_color_cues(logits: Tensor, colors: Tensor) -> Tensor:
    """(B, 2, H, W): each pixel's distance to the local mean foreground and background colors."""
    coarse_colors = resize(F.avg_pool2d(colors, 4, ceil_mode=True), logits.shape[2:])
    weighted = F.pad(coarse_colors, (0, 0, 0, 0, 0, 1), value=1)
    cues = []
    for weights in (logits.sigmoid(), (-logits).sigmoid()):
        sums = F.avg_pool2d(weighted * (weights**3 + 1e-4), 3, 1, 1)
        local_mean = resize(sums[:, :3] / sums[:, 3:], colors.shape[2:])
        cues.append(((colors - local_mean).square().sum(dim=1, keepdim=True) + 0.02).log() / 2)
    return torch.cat(cues, dim=1)


class EdgeUpsampler(nn.Module):
    """A small CNN corrects the upsampled logits, at 1 / `stride` of the input's size."""

    def __init__(self, in_channels: int, width: int = 16, stride: int = 3) -> None:
        super().__init__()
        self.stride = stride
        self.reduce = nn.Conv2d(in_channels, width - 8, 1)
        self.correct = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, 1, 3, padding=1),
        )

    def forward(self, logits: Tensor, hidden: Tensor, images: Tensor) -> Tensor:
        colors = F.avg_pool2d(images, self.stride)
        upsampled = resize(logits, colors.shape[2:])
        with torch.no_grad():
            cues = compute_color_cues(logits, colors)
            evidence = [cues, cues[:, 1:] - cues[:, :1], colors, (upsampled / 2).tanh()]
            evidence = torch.cat([*evidence, upsampled.clamp(-8, 8) / 4], dim=1)  # type: ignore[assignment]
        context = resize(self.reduce(hidden), colors.shape[2:])
        features = torch.cat([evidence.to(context.dtype), context], dim=1)  # type: ignore[attr-defined]
        return upsampled + 2 * self.correct(features.contiguous(memory_format=torch.channels_last))
