"""Changing the resolution of (B, C, H, W) maps."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize bilinearly to (height, width)."""
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)


def pool_to_size(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling. MPS supports only divisible sizes, so it pools on the CPU."""
    source = maps.cpu() if maps.device.type == "mps" else maps
    return F.adaptive_avg_pool2d(source, (size[0], size[1])).to(maps.device)


def compute_coverage(mask: Tensor, size: Sequence[int], value: int = 1) -> Tensor:
    """The fraction of each location of a coarser map in which `mask` equals `value`."""
    return pool_to_size((mask == value).float(), size)
