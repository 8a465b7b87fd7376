"""Principal component analysis of feature vectors."""

import torch
from torch import Tensor


def compute_principal_axes(samples: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest variances of (N, C) `samples`, ascending, and their axes.

    The axes are (C, count). The variances have a floor, for fewer distinct samples than `count`.
    """
    variances, axes = torch.linalg.eigh(samples.mT.cov(correction=0))
    return variances[-count:].clamp(min=1e-3 * variances[-1]), axes[:, -count:]
