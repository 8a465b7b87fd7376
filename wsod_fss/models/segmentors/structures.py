"""What passes between the steps of a few-shot segmentor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsod_fss.models.layers.resizing import resize


@dataclass
class FeatureBatch:
    """The backbone's `levels`, each (B, C, h, w), and perhaps the normalized `images`."""

    levels: list[Tensor]
    images: Tensor | None = None

    def select(self, index: int) -> "FeatureBatch":
        """Return one image, as a batch of one."""
        images = None if self.images is None else self.images[index : index + 1]
        return FeatureBatch([level[index : index + 1] for level in self.levels], images)


class Shot(NamedTuple):
    """One support image of each episode, and its (B, 1, H, W) uint8 mask of 0, 1 and 255."""

    features: FeatureBatch
    mask: Tensor

    def select(self, index: int) -> "Shot":
        """Return one episode's shot, as a batch of one."""
        return Shot(self.features.select(index), self.mask[index : index + 1])


class SupportSource(NamedTuple):
    """A whole support image, (H, W, 3) uint8 BGR, and its (H, W) uint8 mask of 0, 1 and 255.

    `is_partial` means that the background may hold further instances of the class.
    """

    image: np.ndarray
    mask: np.ndarray
    is_partial: bool = False


class SupportClass(NamedTuple):
    """A class's shots, what `encode_support` computed from them, and any `Adaptation`."""

    shots: Sequence[Shot]
    encoding: Any
    adaptation: Any = None


@dataclass
class MaskPrediction:
    """One class's prediction.

    Attributes:
        logits: (B, 1, h, w) foreground log-odds over the whole input.
        auxiliary: further logits that get a loss.
        presence: (B,) log-odds that the class is in the query.
        similarity: (B, 1, h, w) similarity to the support, comparable between classes.
    """

    logits: Tensor
    auxiliary: list[Tensor] = field(default_factory=list)
    presence: Tensor | None = None
    similarity: Tensor | None = None

    def compute_presence(self) -> Tensor:
        """(B,) probabilities; without a presence head, those of the highest-scoring pixel."""
        logits = self.logits.amax(dim=(1, 2, 3)) if self.presence is None else self.presence
        return logits.float().sigmoid()

    def compute_scores(self) -> Tensor:
        """(B, 1, h, w) foreground probabilities; all under 0.5 if the class is judged absent."""
        scores = self.logits.float().sigmoid()
        if self.presence is None:
            return scores
        presence = self.compute_presence()[:, None, None, None]
        return scores * torch.where(presence > 0.5, 1.0, presence)


def resolve_class_overlaps(predictions: Sequence[MaskPrediction]) -> Tensor:
    """One query's (classes, h, w) scores. A contested pixel goes to the most similar class."""
    scores = torch.cat([prediction.compute_scores()[0] for prediction in predictions])
    maps = [item.similarity for item in predictions if item.similarity is not None]
    if len(maps) < 2:
        return scores
    similarity = resize(torch.cat(maps), scores.shape[1:])[:, 0].masked_fill(scores <= 0.5, -1e4)
    return torch.where(similarity < similarity.amax(dim=0), scores.clamp(max=0.45), scores)
