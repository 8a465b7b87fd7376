"""WCCN's stage 2: the weak segmentation network, supervised by stage 1."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.models.dense_heads.location_head import DenseClassifier
from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.models.losses.tag_losses import compute_weak_segmentation_loss, is_known
from wsod_fss.registry import MODELS


@MODELS.register_module()
class SegmentationHead(DenseClassifier):
    """Predicts (B, 1 + C, H, W) logits, background first.

    Locations where a peak-normalized map exceeds `foreground` are targets for its class; those
    where all maps are under `background` are background; the rest are ignored.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        foreground: float = 0.3,
        background: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, num_classes + 1, **kwargs)
        self.foreground, self.background = foreground, background

    def get_targets(self, maps: Tensor, predicted: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
        """Return G and alpha, each (B, H, W), from stage 1's maps.

        `predicted` (B, C) marks the classes that stage 1 detects. If such a class's tag is
        unknown, its region is ignored instead of being background.
        """
        activation, best = (maps * (tags == PRESENT)[..., None, None]).max(dim=1)
        unknown = (maps * (predicted & ~is_known(tags))[..., None, None]).amax(dim=1)
        is_foreground = activation > self.foreground
        is_background = torch.maximum(activation, unknown) < self.background
        return (best + 1) * is_foreground, (is_foreground | is_background).float()

    def loss(
        self,
        logits: Tensor,
        features: PaddedFeatures,
        maps: Tensor,
        predicted: Tensor,
        tags: Tensor,
    ) -> Tensor:
        """Return L_seg for the targets of `get_targets`."""
        target, alpha = self.get_targets(maps, predicted, tags)
        valid = features.valid_mask
        return compute_weak_segmentation_loss(logits, tags, target, alpha * valid[:, 0], valid)

    @staticmethod
    def compute_masks(logits: Tensor, allowed: Tensor | None) -> Tensor:
        """(B, C, H, W) probabilities, from a softmax over background and the `allowed` (B, C)."""
        if allowed is not None:
            logits = logits.masked_fill(~F.pad(allowed, (1, 0), value=True)[..., None, None], -1e4)
        return logits.detach().softmax(dim=1)[:, 1:]
