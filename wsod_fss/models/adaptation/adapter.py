"""Fitting an `Adaptation` to a support."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.models.adaptation.fusion import Adaptation
from wsod_fss.models.adaptation.self_check import ScoredView
from wsod_fss.models.adaptation.views import measure_object_size
from wsod_fss.models.backbones.feature_memory import FeatureMemory
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.structures import Shot, SupportClass, SupportSource
from wsod_fss.registry import MODELS


@MODELS.register_module()
class SupportAdapter:
    """Adapts a `SimilarityBriNet` to one class's support. No trained weight changes.

    Args:
        views, domain, probe, fusion, self_check: the configs of its parts.
        max_folds: of the cross-validation.
    """

    def __init__(
        self,
        views: dict | None = None,
        domain: dict | None = None,
        probe: dict | None = None,
        fusion: dict | None = None,
        self_check: dict | None = None,
        max_folds: int = 5,
    ) -> None:
        self.views: Any = MODELS.build(views or {"type": "SupportViews"})
        self.domain: Any = MODELS.build(domain or {"type": "DomainShift"})
        self.probe: Any = MODELS.build(probe or {"type": "KernelProbe"})
        self.fusion: Any = MODELS.build(fusion or {"type": "ProbeFusion"})
        self.self_check: Any = MODELS.build(self_check or {"type": "SelfCheck"})
        self.max_folds = max_folds

    def __call__(
        self,
        model: Any,
        shots: Sequence[Shot],
        sources: Sequence[SupportSource],
        input_shape: tuple[int, int],
        negatives: Iterable[np.ndarray] = (),
        tile_size: int | None = None,
        memory: FeatureMemory | None = None,
    ) -> SupportClass:
        """Adapt to the whole images `sources`, of which `shots` are the head's crops.

        Args:
            input_shape: the queries' (H, W) at the backbone.
            negatives: (H, W, 3) BGR images without the class.
            tile_size: the side of the queries' tiles in pixels; by default from the object size.
            memory: shares the features of equal views with the calls for other classes.
        """

        def extract_view(image: np.ndarray, mask: np.ndarray) -> Shot:
            features = model.extract_feat(model.data_preprocessor.stack_images([image]), memory)
            return Shot(features, torch.from_numpy(mask)[None, None].to(model.device))

        self.probe.prepare(model)
        object_size = measure_object_size([source.mask for source in sources])
        tile_size = tile_size or self.views.compute_tile_size(object_size)
        crops = [self.views.crop_support(source, tile_size, input_shape) for source in sources]
        views = [[extract_view(*crop) for crop in shot] for shot in crops]
        empty_mask = np.zeros(input_shape, np.uint8)
        negative_views = [
            extract_view(crop, empty_mask)
            for image in negatives
            for crop in self.views.crop_negative(image, tile_size, input_shape)
        ]
        if is_partial := any(source.is_partial for source in sources):
            views = self._label_other_instances(views, sources, negative_views)

        flat = [view for shot in views for view in shot]
        # Several shots are held out in turn; a single shot's views are.
        folds = [k % self.max_folds for k, shot in enumerate(views) for _ in shot]
        folds = (folds if len(views) > 1 else list(range(len(flat)))) + [-1] * len(negative_views)
        fits = self.probe.fit(flat + negative_views, folds)
        pairs = zip(flat + negative_views, folds, strict=True)
        scores = [self.probe.predict(fits[fold], view.features) for view, fold in pairs]
        adaptation = Adaptation(
            probe=self.probe,
            fusion=self.fusion,
            weights=fits[-1],
            recentering=self.domain.measure_shift(model, flat),
            presence_threshold=self.self_check.select_presence_threshold(self.probe, flat, scores),
            object_size=object_size,
            support_size=float(np.median([max(source.mask.shape) for source in sources])),
        )
        recenter = adaptation.recentering.apply
        shots = [Shot(recenter(shot.features), shot.mask) for shot in shots]
        embeddings = [model.embed(shot.features) for shot in shots]
        negative_tokens = [model.embed(recenter(view.features)) for view in negative_views]

        def encode(held_out: int | None = None) -> Any:
            kept = [k for k in range(len(shots)) if k != held_out] or [0]
            masks = [shots[k].mask for k in kept]
            return model.encode_support([embeddings[k] for k in kept], masks, negative_tokens)

        def predict(index: int, encoding: Any) -> ScoredView:
            view = flat[index]
            head = model.decode_query(model.embed(recenter(view.features)), encoding)
            return ScoredView(view, head, scores[index])

        last_views = range(len(views[0]) - 1, len(flat), len(views[0]))[: self.max_folds]
        present = [predict(index, encode(k)) for k, index in enumerate(last_views)]
        encoding = encode()
        heads = [model.decode_query(tokens, encoding) for tokens in negative_tokens]
        absent = list(map(ScoredView, negative_views, heads, scores[len(flat) :]))
        adaptation = self.self_check.select_probe_weight(adaptation, present, is_partial)
        adaptation = self.self_check.select_presence_offset(adaptation, present, absent)
        return SupportClass(shots, encoding, adaptation)

    def _label_other_instances(
        self,
        views: list[list[Shot]],
        sources: Sequence[SupportSource],
        negative_views: list[Shot],
        thresholds: tuple[float, float] = (0.3, 0.45),
    ) -> list[list[Shot]]:
        """In partially annotated shots, label what resembles the exemplar by a first probe.

        Below and above `thresholds`, as shares of the exemplar's peak score, an ignored pixel
        becomes background and foreground.
        """
        uncertain = [
            [
                self.probe.ignore_similar_patches(view) if source.is_partial else view
                for view in shot
            ]
            for shot, source in zip(views, sources, strict=True)
        ]
        flat = [view for shot in uncertain for view in shot] + negative_views
        weights = self.probe.fit(flat, [-1] * len(flat))[-1]

        def label(original: Shot, view: Shot) -> Shot:
            if view is original:
                return view
            view_scores = self.probe.predict(weights, view.features)
            peak = self.probe.compute_peak(view_scores, view.mask == 1)
            relative = resize(view_scores, view.mask.shape[2:]) / peak
            is_open = (view.mask == IGNORE_INDEX) & (original.mask == 0)
            mask = view.mask.masked_fill(is_open & (relative < thresholds[0]), 0)
            return view._replace(mask=mask.masked_fill(is_open & (relative > thresholds[1]), 1))

        return [list(map(label, *pair)) for pair in zip(views, uncertain, strict=True)]
