"""What an adapter learns from one class's support, and how that changes a prediction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsod_fss.models.adaptation.domain import Recentering
from wsod_fss.models.adaptation.probe import KernelProbe, ProbeWeights
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.structures import FeatureBatch, MaskPrediction
from wsod_fss.registry import MODELS


@MODELS.register_module()
@dataclass
class ProbeFusion:
    """Converts a probe's scores to log-odds, and averages them with the trained head's.

    Attributes:
        peak_ratio, max_threshold: the probe's mask threshold is this share of the query's peak
            score, up to that limit. Small and unfamiliar objects have low peaks.
        mask_slope: the log-odds of a score at twice the mask threshold.
        presence_slope: the log-odds of a peak at twice the presence threshold.
        max_logit: the head's log-odds are clamped to this, so that the probe can overrule them.
    """

    peak_ratio: float = 0.6
    max_threshold: float = 0.42
    mask_slope: float = 4.0
    presence_slope: float = 8.0
    max_logit: float = 6.0

    def __call__(
        self, head: MaskPrediction, scores: Tensor, peak: Tensor, adaptation: "Adaptation"
    ) -> MaskPrediction:
        weight, presence_threshold = adaptation.probe_weight, adaptation.presence_threshold
        threshold = (self.peak_ratio * peak.clamp(min=presence_threshold)).clamp(
            max=self.max_threshold
        )
        logits = self.mask_slope * (resize(scores, head.logits.shape[2:]) / threshold - 1)
        logits = head.logits.float().clamp(-self.max_logit, self.max_logit).lerp(logits, weight)
        assert head.presence is not None and head.similarity is not None
        presence = self.presence_slope * (peak / presence_threshold - 1).clamp(max=1)
        presence = head.presence.float().lerp(presence, weight * adaptation.recentering.shift)
        similarity = head.similarity.lerp(resize(scores, head.similarity.shape[2:]), weight)
        return MaskPrediction(logits, [], presence - adaptation.presence_offset, similarity)


@dataclass
class Adaptation:
    """One class's adapted state.

    Attributes:
        probe_weight: the probe's share of the mask log-odds. Its share of the presence log-odds is
            `recentering.shift` times that.
        presence_threshold: the probe's peak score at which the class is as likely as not present.
        presence_offset: subtracted from the presence log-odds, to reject the negative images.
        self_check: the IoU on held-out views of the support, from 0 to 1.
        object_size: the square root of a support object's area, in pixels.
        support_size: the support images' median long side, in pixels.
    """

    probe: KernelProbe
    fusion: ProbeFusion
    weights: ProbeWeights
    recentering: Recentering
    presence_threshold: float
    object_size: float
    support_size: float
    probe_weight: float = 0.0
    presence_offset: float = 0.0
    self_check: float = 0.0

    def fuse(
        self, head: MaskPrediction, query: FeatureBatch, scores: Tensor | None = None
    ) -> MaskPrediction:
        """Combine the head's prediction with the probe's `scores`, by default those of `query`."""
        if scores is None:
            scores = self.probe.predict(self.weights, query)
        with torch.autocast(scores.device.type, enabled=False):
            return self.fusion(head, scores, self.probe.compute_peak(scores), self)
