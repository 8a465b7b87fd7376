"""Selecting an `Adaptation`'s settings by how well it predicts held-out views of the support."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.models.adaptation.fusion import Adaptation
from wsod_fss.models.adaptation.probe import KernelProbe
from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.segmentors.refinement import compute_foreground_iou
from wsod_fss.models.segmentors.structures import MaskPrediction, Shot
from wsod_fss.registry import MODELS


class ScoredView(NamedTuple):
    """A view of the support or of a negative image, with the head's and the probe's outputs."""

    view: Shot
    head: MaskPrediction
    scores: Tensor

    def fuse(self, adaptation: Adaptation) -> MaskPrediction:
        """Return the prediction under these settings."""
        return adaptation.fuse(self.head, self.view.features, self.scores)

    def compute_iou(self, adaptation: Adaptation) -> float:
        """Return that prediction's IoU with the view's mask."""
        margins = self.fuse(adaptation).compute_scores() - 0.5
        return compute_foreground_iou([margins], [self.view.mask]).item()


@MODELS.register_module()
@dataclass
class SelfCheck:
    """Selects the presence threshold, the probe's weight and the presence offset, in that order.

    Attributes:
        prior_weights: the probe's default weight without and with a domain shift, for one shot
            and for five.
        weight_penalties: the self-check IoU that a whole unit of deviation from that default must
            gain, for one shot and for five. Copies of one shot favor the probe.
        presence_range: the limits of the probe's presence threshold.
        presence_margin: negative images get presence log-odds at least this far under 0.
    """

    prior_weights: Sequence[tuple[float, float]] = ((0.1, 0.5), (0.35, 0.6))
    weight_penalties: tuple[float, float] = (0.4, 0.08)
    presence_range: tuple[float, float] = (0.04, 0.5)
    presence_margin: float = 1.0

    def select_presence_threshold(
        self, probe: KernelProbe, views: Sequence[Shot], scores: Sequence[Tensor]
    ) -> float:
        """Halfway between the held-out peaks on the object and a patch or more away from it."""
        peaks = []
        for view, view_scores in zip(views, scores, strict=False):
            grid = view.features.levels[0].shape[2:]
            is_distant = F.max_pool2d(1 - compute_coverage(view.mask, grid, 0), 3, 1, 1) < 1e-4
            regions = view.mask == 1, is_distant
            peaks.append([probe.compute_peak(view_scores, x).item() for x in regions])
        return float(np.clip(np.median(peaks, axis=0).mean(), *self.presence_range))

    def select_probe_weight(
        self, adaptation: Adaptation, present: Sequence[ScoredView], is_partial: bool
    ) -> Adaptation:
        """Set `probe_weight` and `self_check`, from one view of each of up to five shots.

        A partial mask was completed by the probe, so it keeps the default weight.
        """
        shift = adaptation.recentering.shift
        priors = [np.interp(shift, (0, 1), pair) for pair in self.prior_weights]
        prior = float(np.interp(len(present), (1, 5), priors))
        penalty = np.interp(len(present), (1, 5), self.weight_penalties)
        weights = [prior] if is_partial else [prior, *np.linspace(0, 1, 9).tolist()]
        candidates = [replace(adaptation, probe_weight=weight) for weight in weights]
        for candidate in candidates:
            candidate.self_check = float(np.mean([x.compute_iou(candidate) for x in present]))
        return max(candidates, key=lambda x: x.self_check - penalty * abs(x.probe_weight - prior))

    def select_presence_offset(
        self, adaptation: Adaptation, present: Sequence[ScoredView], absent: Sequence[ScoredView]
    ) -> Adaptation:
        """Reject the negative views, but stay under halfway to the support's own presence."""
        if not absent:
            return adaptation
        positive, negative = (
            max(x.fuse(adaptation).compute_presence().logit(eps=1e-6).item() for x in group)
            for group in (present, absent)
        )
        offset = min(negative + self.presence_margin, (negative + positive) / 2)
        return replace(adaptation, presence_offset=max(offset, 0.0))
