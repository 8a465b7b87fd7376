"""A location head that pools by log-sum-exp, which lies between the average and the maximum."""

from typing import Any

import torch
from torch import Tensor

from wsod_fss.models import LocationHead, PaddedFeatures
from wsod_fss.registry import MODELS


@MODELS.register_module()
class LogSumExpHead(LocationHead):
    """A higher `sharpness` approaches max pooling, and a lower one average pooling."""

    def __init__(self, sharpness: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sharpness = sharpness

    def pool(self, logits: Tensor, features: PaddedFeatures) -> Tensor:
        """(B, C, H, W) -> (B, C)."""
        scaled = (self.sharpness * logits).masked_fill(~features.valid_mask, -torch.inf)
        return (
            scaled.logsumexp(dim=(2, 3)) - features.valid_mask.sum(dim=(2, 3)).log()
        ) / self.sharpness
