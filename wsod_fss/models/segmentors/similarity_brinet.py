"""BriNet's exchange, correlation and decoder, on similarities between frozen patch tokens."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.errors import InputError
from wsod_fss.models.decode_heads.similarity.calibration import calibrate_statistics
from wsod_fss.models.layers.tokens import (
    PatchStatistics,
    SupportTokens,
    Tokens,
    sample_tokens,
    stack_levels,
)
from wsod_fss.models.losses.mask_losses import compute_entropy_iou_loss
from wsod_fss.models.segmentors.base import FewShotSegmentor
from wsod_fss.models.segmentors.structures import FeatureBatch, MaskPrediction, Shot
from wsod_fss.registry import MODELS

SupportEncoding = tuple[SupportTokens, tuple[Tensor, Tensor]]


@MODELS.register_module()
class SimilarityBriNet(FewShotSegmentor):
    """The head reads only similarities, never class features, so it transfers to novel classes.

    Args:
        samples: the tokens sampled from each shot's foreground, and from its background.
        presence_shift: added to the presence log-odds at test time; lower gives more empty masks.
        presence_weight: of the presence loss.
        calibration: keyword arguments of `calibrate_statistics`.
        adapter: adapts the model to each support, at test time.
        skipped_levels: the backbone's first levels, which only the adapter reads.
    """

    needs_images = True

    def __init__(
        self,
        exchange: dict,
        correlation: dict,
        decoder: dict,
        samples: int = 128,
        presence_shift: float = 0.0,
        presence_weight: float = 0.5,
        calibration: dict | None = None,
        adapter: dict | None = None,
        skipped_levels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.adapter, self.skipped_levels = adapter and MODELS.build(adapter), skipped_levels
        if self.adapter and max(self.adapter.probe.levels) >= len(self.backbone.out_channels):
            raise InputError(
                f"model.adapter.probe.levels is {self.adapter.probe.levels}, but the backbone has "
                f"{len(self.backbone.out_channels)} levels. Change either."
            )
        levels = len(self.backbone.out_channels) - skipped_levels + 1
        self.samples, self.calibration = samples, calibration or {}
        self.presence_shift, self.presence_weight = presence_shift, presence_weight
        self.statistics = PatchStatistics(levels - 1, self.backbone.out_channels[-1])
        self.exchange: Any = MODELS.build(exchange)
        self.correlation: Any = MODELS.build(correlation)
        maps = self.exchange.maps_per_level * levels + self.correlation.count_maps(levels)
        self.decoder: Any = MODELS.build({**decoder, "maps": maps, "levels": levels})

    def calibrate(self, load_batch: Callable[[int], dict], num_samples: int) -> None:
        """Estimate `statistics` once. `load_batch(i)` is training episode i, preprocessed."""

        def load_episode(index: int) -> tuple:
            batch = load_batch(index)
            query, shots = self.extract_episodes(batch["inputs"])
            shot = Shot(self.select_head_levels(shots[0].features), shots[0].mask)
            return self.select_head_levels(query), shot, batch["data_samples"][0]

        if not self.statistics.num_samples:
            calibrate_statistics(self.statistics, load_episode, num_samples, **self.calibration)

    def select_head_levels(self, features: FeatureBatch) -> FeatureBatch:
        """Return the levels that the head reads."""
        return FeatureBatch(features.levels[self.skipped_levels :], features.images)

    def embed(self, features: FeatureBatch) -> Tokens:
        """Center, whiten and normalize the patch tokens."""
        height, width = features.levels[0].shape[2:]
        normalized = self.statistics(stack_levels(self.select_head_levels(features).levels))
        return Tokens(normalized, (height, width), features.images)

    def encode_support(
        self,
        embeddings: Sequence[Tokens],
        masks: Sequence[Tensor],
        negatives: Sequence[Tokens] = (),
    ) -> SupportEncoding:
        """Sample foreground and background tokens, and fit the correlation's kernels to them.

        Half of the background then becomes the tokens of `negatives`, images without the class in
        a batch of one, that are most similar to the foreground.
        """
        shots = list(zip(embeddings, masks, strict=True))
        foreground, background = (
            torch.stack([sample_tokens(*shot, value, self.samples) for shot in shots], dim=2)
            for value in (1, 0)
        )
        if negatives:
            candidates = torch.cat([item.normalized[0] for item in negatives], dim=1)
            similarity = candidates[0] @ foreground[0, 0].flatten(0, 1).mean(dim=0)
            hardest = similarity.topk(min(2 * self.samples, len(similarity))).indices
            ranks = torch.linspace(0, len(hardest) - 1, self.samples // 2).long()
            background[0, :, :, 1::2] = candidates[:, None, hardest[ranks]]
        tokens = SupportTokens(foreground, background)
        return tokens, self.correlation.fit(tokens, self.statistics.moment)

    def decode_query(self, query: Tokens, support: SupportEncoding) -> MaskPrediction:
        """Decode the exchange's and the correlation's similarity maps."""
        tokens, kernels = support
        maps = self.exchange(query.normalized, tokens), self.correlation(query.normalized, kernels)
        prediction = self.decoder(torch.cat(maps, dim=1), query, kernels[0])
        if not self.training:
            prediction.presence = prediction.presence + self.presence_shift
        return prediction

    def get_refined_parameters(self) -> Iterable[nn.Parameter]:
        """Online refinement updates the decoder's first layer."""
        return self.decoder.stem.parameters()

    def loss_by_feat(self, prediction: MaskPrediction, gt_masks: Tensor) -> dict[str, Tensor]:
        """The mask losses cover only queries that contain the class; presence covers all."""
        assert prediction.presence is not None
        present = (gt_masks == 1).flatten(1).any(dim=1).float()
        weights = present / present.sum().clamp(min=1)
        losses = {}
        # The coarse logits are compared at twice their size, to localize the boundaries.
        for name, outputs, scale in [
            ("loss_seg", [prediction.logits], 1),
            ("loss_aux", prediction.auxiliary, 2),
        ]:
            size = [side * scale for side in outputs[0].shape[2:]]
            target = F.interpolate(gt_masks.float(), size, mode="nearest-exact")
            per_output = torch.stack([compute_entropy_iou_loss(x, target) for x in outputs])
            losses[name] = (per_output.mean(dim=0) * weights).sum()
        entropy = F.binary_cross_entropy_with_logits(prediction.presence, present)
        return losses | {"loss_presence": self.presence_weight * entropy}
