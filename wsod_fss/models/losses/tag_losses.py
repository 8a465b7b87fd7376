"""Losses on tags. `tags` is (B, C) of `PRESENT`, `ABSENT`, `UNKNOWN` and `WEAK_NEGATIVE`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.annotations.label_values import ABSENT, PRESENT
from wsod_fss.structures import WEAK_NEGATIVE


def is_known(tags: Tensor) -> Tensor:
    """Return where a tag is present or absent."""
    return (tags == PRESENT) | (tags == ABSENT)


def compute_tag_weights(tags: Tensor, weak_negative_weight: float = 0.2) -> Tensor:
    """Return each tag's loss weight. Most weak negatives are true negatives, but not all."""
    return is_known(tags) + weak_negative_weight * (tags == WEAK_NEGATIVE)


def compute_binary_tag_loss(logits: Tensor, tags: Tensor) -> Tensor:
    """Binary cross-entropy of (B, C) logits, as a weighted mean over the tags."""
    weights = compute_tag_weights(tags)
    total = F.binary_cross_entropy_with_logits(
        logits.float(), (tags == PRESENT).float(), weights, reduction="sum"
    )
    return total / weights.sum().clamp(min=1)


def compute_softmax_tag_loss(scores: Tensor, tags: Tensor) -> Tensor:
    """The paper's L_MIL, -sum_c y_c log softmax(scores)_c, averaged over images."""
    log_p = scores.float().masked_fill(compute_tag_weights(tags) == 0, -1e4).log_softmax(dim=1)
    return -torch.where(tags == PRESENT, log_p, 0).sum(dim=1).mean()


def compute_weak_segmentation_loss(
    logits: Tensor, tags: Tensor, target: Tensor, alpha: Tensor, valid_mask: Tensor
) -> Tensor:
    """The paper's L_seg, averaged over images.

    Args:
        logits: (B, 1 + C, H, W), background first.
        target: G, (B, H, W).
        alpha: (B, H, W); zero at locations without supervision.
        valid_mask: (B, 1, H, W), false on padding.
    """
    tags = F.pad(tags, (1, 0), value=PRESENT)
    # An unknown class competes in the softmax as it will at test time, but gets no gradient.
    logits = torch.where(is_known(tags)[..., None, None], logits, logits.detach())
    log_s = logits.log_softmax(dim=1)
    log_peak = log_s.masked_fill(~valid_mask, -1e4).amax(dim=(2, 3))

    def average(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).flatten(1).sum(1) / weights.flatten(1).sum(1).clamp(min=1e-6)

    present = average(log_peak, (tags == PRESENT).float())
    absent = average(torch.log1p(-log_peak.exp().clamp(max=1 - 1e-6)), (tags == ABSENT).float())
    supervised = average(log_s.gather(1, target[:, None])[:, 0], alpha)
    return -(present + absent + supervised).mean()
