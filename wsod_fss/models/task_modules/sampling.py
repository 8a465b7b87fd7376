"""Selecting a fixed number of locations, deterministically and on the device."""

import torch
from torch import Tensor


def sample_systematically(weights: Tensor, count: int) -> Tensor:
    """Systematic sampling: (rows, N) weights -> (rows, count) indices."""
    cumulative = weights.cumsum(dim=1)
    steps = (torch.arange(count, device=weights.device) + 0.5) / count
    # A count instead of `searchsorted`, which ONNX lacks.
    indices = (cumulative[:, None] < (steps * cumulative[:, -1:])[..., None]).sum(dim=2)
    return indices.clamp(max=weights.shape[1] - 1)
