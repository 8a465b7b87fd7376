"""WCCN (Diba et al., 2017): location, segmentation, then multiple instance learning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.errors import InputError
from wsod_fss.models.detectors.base import DetectorOutput, WeakDetector, get_input_scale
from wsod_fss.models.layers.padded_features import PaddedFeatures, normalize_by_peak
from wsod_fss.models.losses.tag_losses import compute_binary_tag_loss, compute_tag_weights
from wsod_fss.models.task_modules.components import extract_instances
from wsod_fss.registry import MODELS


def get_training_progress() -> float:
    """Return the completed fraction of the current run, or 1 outside a runner."""
    hub = MessageHub.get_current_instance()
    return hub.get_info("iter", 1) / hub.get_info("max_iters", 1)


@MODELS.register_module()
class WCCN(WeakDetector):
    """All stages read the same features, and their losses are summed.

    Args:
        proposal_head: selects candidate boxes from the class maps.
        neck: transforms the backbone's features for all stages.
        assigner: with it, `seg_head` and `proposal_head` learn from the samples' `pseudo_instances`
            alone, which `InstanceMiningHook` supplies, instead of from stage 1's maps.
        seg_head: None gives the two-stage cascade.
        mil_head: None scores the candidates by the maps alone.
        smoothing_rounds, smoothing_temperature: propagate the maps between similar features.
        smoothing_level: the index of the level whose features are compared.
        use_unsmoothed_maps: detect from stage 2's unsmoothed maps, which keep small objects apart.
        stage_start_ratios: the fractions of training after which stages 2 and 3 start.
        object_threshold: map components above this are the pseudo instances, unless the samples
            have `pseudo_instances`. None if no part needs them.
        score_exponents: of the tag's, the candidate's and the MIL head's score in a box's score.
        topk_classes, tag_threshold: at test time, boxes are predicted for the `topk_classes`
            highest-scoring classes, and for any other whose tag score exceeds `tag_threshold`.
        copy_paste_weight: of the box regressor's loss on copy-paste images.
    """

    def __init__(
        self,
        loc_head: dict,
        proposal_head: dict,
        seg_head: dict | None = None,
        mil_head: dict | None = None,
        smoothing_rounds: int = 0,
        smoothing_temperature: float = 0.1,
        use_unsmoothed_maps: bool = False,
        stage_start_ratios: tuple[float, float] = (0.0, 0.0),
        object_threshold: float | None = None,
        score_exponents: tuple[float, float, float] = (1.0, 1.0, 1.0),
        topk_classes: int = 5,
        tag_threshold: float = 0.1,
        copy_paste_weight: float = 0.7,
        neck: dict | None = None,
        assigner: dict | None = None,
        smoothing_level: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        level_channels = self.level_channels
        self.neck: Any = MODELS.build({**neck, "level_channels": level_channels}) if neck else None
        self.assigner: Any = assigner and MODELS.build(assigner)
        level_channels = [self.neck.out_channels] if self.neck else level_channels
        sizes = {"in_channels": level_channels[-1], "num_classes": self.num_classes}
        self.loc_head: Any = MODELS.build({**loc_head, **sizes})
        self.seg_head: Any = seg_head and MODELS.build({**seg_head, **sizes})
        self.mil_head: Any = mil_head and MODELS.build({**mil_head, **sizes})
        classes = {"num_classes": self.num_classes} if assigner else {}
        self.proposal_head = MODELS.build(
            {**proposal_head, **classes, "level_channels": level_channels}
        )
        self.smoothing_rounds, self.smoothing_temperature = smoothing_rounds, smoothing_temperature
        self.use_unsmoothed_maps, self.stage_start_ratios = use_unsmoothed_maps, stage_start_ratios
        self.object_threshold, self.score_exponents = object_threshold, score_exponents
        self.topk_classes, self.tag_threshold = topk_classes, tag_threshold
        self.copy_paste_weight, self.smoothing_level = copy_paste_weight, smoothing_level

    def apply_neck(self, features: PaddedFeatures) -> PaddedFeatures:
        """Return the features that the heads read."""
        return self.neck(features) if self.neck else features

    def _create_smoother(self, features: PaddedFeatures) -> Callable[[Tensor], Tensor]:
        affinity: Any = self.smoothing_rounds and features.compute_affinity(
            self.smoothing_temperature, self.smoothing_level
        )

        def smooth(maps: Tensor) -> Tensor:
            values = maps.flatten(2).mT
            for _ in range(self.smoothing_rounds):
                values = affinity @ values
            return values.mT.reshape(maps.shape).float() * features.valid_mask

        return smooth

    def _forward(self, inputs: Any, data_samples: list | None = None) -> Tensor:
        """Return stage 1's class logits, (B, C, h, w)."""
        return self.loc_head(self.apply_neck(self.extract_feat(inputs, data_samples)))

    def loss(self, inputs: Any, data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        """Return the losses of the stages that have started."""
        cpu_tags, progress = self.get_tags(data_samples), get_training_progress()
        tags = cpu_tags.to(self.device)
        features = self.apply_neck(self.extract_feat(inputs, data_samples))
        logits = self.loc_head(features)
        tag_logits = self.loc_head.pool(logits, features)
        losses = {"loss_loc": compute_binary_tag_loss(tag_logits, tags)}
        losses |= self.loc_head.compute_background_loss(logits, features, cpu_tags)
        if self.assigner:
            losses |= self._compute_instance_losses(features, data_samples, cpu_tags)
            return losses | self._compute_copy_paste_loss(data_samples)
        if progress < self.stage_start_ratios[self.seg_head is None]:
            return losses

        smooth = self._create_smoother(features)
        maps = normalize_by_peak(smooth(self.loc_head.compute_activation(logits, features)))
        if self.seg_head is not None:
            seg_logits, predicted = self.seg_head(features), tag_logits.detach() > 0
            losses["loss_seg"] = self.seg_head.loss(seg_logits, features, maps, predicted, tags)
            if progress < self.stage_start_ratios[1]:
                return losses
            masks = self.seg_head.compute_masks(seg_logits, tags != ABSENT)
            maps = normalize_by_peak(smooth(masks))

        # The highest-scoring absent class supplies the bag's hard negatives.
        present = cpu_tags == PRESENT
        negative = ~present & (compute_tag_weights(cpu_tags) > 0)
        hardest = tag_logits.detach().cpu().masked_fill(~negative, -torch.inf).argmax(1, True)
        pairs = (present | (negative & (torch.arange(self.num_classes) == hardest))).nonzero()
        targets = self._get_targets(data_samples, features, maps, present)
        proposals = self.get_proposals(features, data_samples)
        candidates, box_losses = self.proposal_head(features, maps, pairs, proposals, targets)
        if self.mil_head is not None and len(candidates):
            losses |= self.mil_head.loss(features, candidates, tags, targets)
        return losses | box_losses | self._compute_copy_paste_loss(data_samples)

    def _compute_instance_losses(
        self, features: PaddedFeatures, samples: list[DetDataSample], cpu_tags: Tensor
    ) -> dict[str, Tensor]:
        """Return the losses of stages 2 and 3 on the targets of `assigner`."""
        if "pseudo_instances" not in samples[0]:
            raise InputError(
                "model.assigner needs instances. Add InstanceMiningHook to custom_hooks."
            )
        instances = list(map(self._project_pseudo_instances, samples, features.shapes))
        features, targets = self.assigner(features, instances, cpu_tags)
        logits = self.seg_head(features)
        losses = self.proposal_head.loss(features, self.seg_head.compute_masks(logits), targets)
        return losses | {"loss_seg": targets.compute_class_loss(logits.permute(0, 2, 3, 1))}

    def _compute_copy_paste_loss(self, data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        """`copy_paste` is a further sample with `feats`; it trains only the box regressor."""
        samples = [sample.copy_paste for sample in data_samples if "copy_paste" in sample]
        if not samples:
            return {}
        levels = list(zip(*(sample.feats for sample in samples), strict=True))
        features = self.apply_neck(self.extract_feat({"feats": levels}))
        if self.assigner:
            tags = torch.full((len(samples), self.num_classes), UNKNOWN)
            losses = self._compute_instance_losses(features, samples, tags)
            losses = {name: losses[name] for name in ("loss_box", "loss_iou")}
        else:
            targets = list(map(self._project_pseudo_instances, samples, features.shapes))
            losses = self.proposal_head.loss_by_feat(
                *self.proposal_head.regressor(features), targets
            )
        return {"loss_copy_paste": self.copy_paste_weight * torch.stack([*losses.values()]).sum()}

    def _get_targets(
        self, samples: list[DetDataSample], features: PaddedFeatures, maps: Tensor, present: Tensor
    ) -> list[InstanceData] | None:
        """Return each image's pseudo instances in feature locations, on the CPU."""
        if "pseudo_instances" in samples[0]:
            return list(map(self._project_pseudo_instances, samples, features.shapes))
        if self.object_threshold is None:
            return None
        cpu_maps = maps.cpu()
        return [
            extract_instances(
                features.remove_padding(cpu_maps, index).contiguous().numpy(),
                row.nonzero()[:, 0].tolist(),
                self.object_threshold,
            )
            for index, row in enumerate(present)
        ]

    @staticmethod
    def _project_pseudo_instances(
        sample: DetDataSample, shape: tuple[int, int], min_coverage: float = 0.4
    ) -> InstanceData:
        """Assign each location to the instance that covers most of it, relative to its maximum."""
        instances = sample.pseudo_instances.cpu()
        masks = torch.zeros(0, *shape, dtype=torch.bool)
        if len(instances):
            coverage = F.adaptive_avg_pool2d(instances.masks.float(), shape)
            ratio, best = normalize_by_peak(coverage[None])[0].max(dim=0)
            masks = (best == torch.arange(len(instances))[:, None, None]) & (ratio > min_coverage)
        boxes = instances.bboxes / get_input_scale(sample) * torch.tensor(shape[::-1] * 2)
        scores = instances.get("scores", torch.ones(len(boxes)))
        return InstanceData(bboxes=boxes, labels=instances.labels, masks=masks, scores=scores)

    def _predict_maps(
        self, features: PaddedFeatures, allowed: Tensor | None, unsmoothed: bool
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the tag scores, the maps that select candidates, and each stage's maps."""
        logits, smooth = self.loc_head(features), self._create_smoother(features)
        tag_scores = self.loc_head.pool(logits, features).sigmoid()
        maps = normalize_by_peak(smooth(self.loc_head.compute_activation(logits, features)))
        class_maps = {"location": maps * tag_scores[..., None, None]}
        if self.seg_head is not None:
            masks = self.seg_head.compute_masks(self.seg_head(features), allowed)
            smoothed = smooth(masks)
            maps = masks * features.valid_mask if unsmoothed else smoothed
            maps = maps if self.assigner else normalize_by_peak(maps)
            class_maps["segmentation"] = smoothed.clamp(0, 1)
        return tag_scores, maps, class_maps

    def localize_tags(
        self, features: PaddedFeatures, present: Tensor
    ) -> tuple[Tensor, InstanceData]:
        """Return the maps (B, C, h, w) and the training candidates of the `present` (B, C)."""
        features = self.apply_neck(features)
        _, maps, _ = self._predict_maps(features, present.to(self.device), unsmoothed=False)
        arguments = features, maps, present.nonzero(), [torch.zeros(0, 4)] * len(present)
        if self.assigner:
            return normalize_by_peak(maps), self.proposal_head.predict(*arguments)
        return maps, self.proposal_head(*arguments)[0]

    def predict_instances(
        self, features: PaddedFeatures, proposals: Sequence[Tensor], pairs: Tensor | None = None
    ) -> DetectorOutput:
        """`pairs` lists the (image, class) to detect; by default, the high-scoring tags."""
        features = self.apply_neck(features)
        tag_scores, maps, class_maps = self._predict_maps(features, None, self.use_unsmoothed_maps)
        if pairs is None:
            top = tag_scores.topk(min(self.topk_classes, self.num_classes)).indices
            pairs = (tag_scores > self.tag_threshold).scatter(1, top, True).nonzero()
        instances = self.proposal_head.predict(features, maps, pairs, proposals)
        factors = [tag_scores[instances.img_indices, instances.labels], instances.scores]
        if self.mil_head is not None:
            factors.append(self.mil_head.predict(features, instances))
        powers = [f**exponent for f, exponent in zip(factors, self.score_exponents, strict=False)]
        instances.scores = torch.stack(powers).prod(dim=0)
        return DetectorOutput(instances, tag_scores, class_maps)
