"""Losses on binary masks. Logits are (B, 1, h, w); masks are (B, 1, H, W) of 0, 1 and 255."""

import torch.nn.functional as F
from torch import Tensor

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.models.layers.resizing import resize


def compute_cross_entropy(logits: Tensor, mask: Tensor, foreground_weight: float = 1.0) -> Tensor:
    """The weighted mean over valid pixels; equal to a two-class softmax on the log-odds."""
    weights = (mask == 0) + foreground_weight * (mask == 1)
    total = F.binary_cross_entropy_with_logits(
        resize(logits.float(), mask.shape[2:]), (mask == 1).float(), weights, reduction="sum"
    )
    return total / weights.sum().clamp(min=1)


def compute_entropy_iou_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """(B,): cross-entropy plus soft IoU, which keeps small objects from being neglected."""
    logits = resize(logits.float(), mask.shape[2:])
    target, valid_mask = (mask == 1).float(), (mask != IGNORE_INDEX).float()
    entropy = F.binary_cross_entropy_with_logits(logits, target, valid_mask, reduction="none")
    scores = logits.sigmoid() * valid_mask
    intersection = (scores * target).sum(dim=(1, 2, 3))
    union = (scores + target).sum(dim=(1, 2, 3)) - intersection
    return 2 * entropy.mean(dim=(1, 2, 3)) + 1 - intersection / (union + 1)
