"""WCCN's stage 1: the location network."""

from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor, nn

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.errors import InputError
from wsod_fss.models.layers.padded_features import PaddedFeatures, apply_pointwise
from wsod_fss.models.losses.tag_losses import compute_tag_weights
from wsod_fss.registry import MODELS


class DenseClassifier(BaseModule):
    """An optional 3 x 3 convolution, then a linear classifier: (B, out_channels, H, W) logits."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.hidden = nn.Sequential()
        if hidden_channels:
            self.hidden.extend([nn.Conv2d(in_channels, hidden_channels, 3, padding=1), nn.ReLU()])
        self.classifier = nn.Linear(hidden_channels or in_channels, out_channels)
        nn.init.normal_(self.classifier.weight, std=1e-3)

    def forward(self, features: PaddedFeatures) -> Tensor:
        return apply_pointwise(self.classifier, self.hidden(features.levels[-1])).float()


@MODELS.register_module()
class LocationHead(DenseClassifier):
    """Predicts class activation maps, and pools them into tag logits.

    Args:
        pooling: "avg", "max", or "top" for the mean of the `topk` highest locations.
        logit_range: the logits that map to an activation of 0 and to the maximum; None is
            unbounded. An upper bound keeps the most discriminative part from dominating.
        min_peak_logit: a map with a lower peak is shifted up to it, so that it has a region.
        background_ratio: this fraction of a positive image's locations, the lowest-scoring, are
            trained as negatives, which suppresses context such as the sky around an airplane.
        background_weight: the weight of that loss.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        pooling: str = "avg",
        topk: int = 16,
        logit_range: tuple[float, float | None] = (0.0, None),
        min_peak_logit: float = 2.0,
        background_ratio: float = 0.0,
        background_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **kwargs)
        if pooling not in ("avg", "max", "top"):
            raise InputError(f'loc_head.pooling is "{pooling}". Use "avg", "max" or "top".')
        self.pooling, self.topk = pooling, 1 if pooling == "max" else topk
        self.logit_range, self.min_peak_logit = logit_range, min_peak_logit
        self.background_ratio, self.background_weight = background_ratio, background_weight
        nn.init.constant_(self.classifier.bias, -2.0)

    def pool(self, logits: Tensor, features: PaddedFeatures) -> Tensor:
        """(B, C, H, W) -> (B, C)."""
        valid_mask = features.valid_mask
        if self.pooling == "avg":
            return (logits * valid_mask).sum(dim=(2, 3)) / valid_mask.sum(dim=(2, 3))
        count = min(self.topk, *(height * width for height, width in features.shapes))
        flat = logits.masked_fill(~valid_mask, -torch.inf).flatten(2)
        return flat.contiguous().topk(count, dim=2, sorted=False).values.mean(dim=2)

    def compute_background_loss(
        self, logits: Tensor, features: PaddedFeatures, cpu_tags: Tensor
    ) -> dict[str, Tensor]:
        """Return `loss_background`, or nothing if `background_ratio` is 0."""
        if not self.background_ratio:
            return {}
        img_indices, labels = (cpu_tags == PRESENT).nonzero().to(logits.device).unbind(1)
        valid = features.valid_mask[img_indices].flatten(1)
        ordered = logits[img_indices, labels].flatten(1).masked_fill(~valid, 1e4).sort(dim=1).values
        ranks = torch.arange(valid.shape[1], device=valid.device)
        lowest = ranks < self.background_ratio * valid.sum(dim=1, keepdim=True)
        losses = (F.softplus(ordered + 1) * lowest).sum(dim=1) / lowest.sum(dim=1)
        # On the scale of the tag loss, which is a mean over the known tags.
        num_tags = compute_tag_weights(cpu_tags).sum().clamp(min=1)
        return {"loss_background": self.background_weight * losses.sum() / num_tags}

    def compute_activation(self, logits: Tensor, features: PaddedFeatures) -> Tensor:
        """Return the non-negative class activation maps (B, C, H, W), without gradient."""
        logits = logits.detach().masked_fill(~features.valid_mask, -1e4)
        shift = (self.min_peak_logit - logits.amax(dim=(2, 3), keepdim=True)).relu()
        low, high = self.logit_range
        return (logits + shift).clamp(low, high) - low
