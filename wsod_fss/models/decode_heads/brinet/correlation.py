"""The multi-path correlation module (Eq. 4)."""

import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.layers.resizing import pool_to_size
from wsod_fss.registry import MODELS


@MODELS.register_module()
class MultiPathCorrelation(nn.Module):
    """Pool the support globally, by columns and by rows; convolve the query with each, and sum.

    `strips` is w / s: 3 for the paper's 45 x 45 features and s = 15. With 0, only the global
    path is left.
    """

    def __init__(self, strips: int = 3) -> None:
        super().__init__()
        self.strips = strips

    def forward(self, query: Tensor, support: Tensor) -> Tensor:
        """Depthwise, with each episode's own kernels: (batch, channels, h, w) in and out."""
        correlation = query * support.mean((2, 3), keepdim=True)
        if not self.strips:
            return correlation
        columns = pool_to_size(support, (1, self.strips))
        rows = pool_to_size(support, (self.strips, 1))
        height, width = query.shape[2:]
        margin = self.strips // 2
        padded = F.pad(query, [margin] * 4)
        for tap in range(self.strips):
            across = padded[:, :, margin : margin + height, tap : tap + width]
            down = padded[:, :, tap : tap + height, margin : margin + width]
            correlation = correlation.addcmul(across, columns[:, :, :, tap, None])
            correlation = correlation.addcmul(down, rows[:, :, tap, None])
        return correlation


@MODELS.register_module()
class NormalizedCorrelation(MultiPathCorrelation):
    """The correlation over the norms of the query and the global kernel, plus its channel sum.

    The global path's channel sum is a cosine similarity. Without it, the decoder takes thousands
    of steps to start reading the support.
    """

    def forward(self, query: Tensor, support: Tensor) -> Tensor:
        kernel = support.mean((2, 3), keepdim=True)
        norms = query.norm(dim=1, keepdim=True) * kernel.norm(dim=1, keepdim=True)
        correlation = super().forward(query, support) / (norms + 1e-3)
        return query.shape[1] ** 0.5 * correlation + correlation.sum(dim=1, keepdim=True)
