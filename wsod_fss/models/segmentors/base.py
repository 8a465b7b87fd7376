"""The steps that every few-shot segmentor shares."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from wsod_fss.errors import InputError
from wsod_fss.models.backbones.feature_memory import FeatureMemory
from wsod_fss.models.base import BackboneModel
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.losses.mask_losses import compute_cross_entropy
from wsod_fss.models.segmentors.structures import (
    FeatureBatch,
    MaskPrediction,
    Shot,
    SupportClass,
    SupportSource,
    resolve_class_overlaps,
)
from wsod_fss.registry import MODELS
from wsod_fss.runtime.parallel import split_batches


def set_mask_prediction(sample: SegDataSample, scores: Tensor, presence: Tensor) -> None:
    """Store (1, H, W) probabilities as `seg_logits` and `pred_sem_seg`, with `pred_presence`."""
    sample.seg_logits = PixelData(data=scores.logit(eps=1e-6))
    sample.pred_sem_seg = PixelData(data=(scores > 0.5).byte())
    sample.pred_presence = presence


class FewShotSegmentor(BackboneModel):
    """`extract_feat`, `embed`, `encode_support` once, then `decode_query` for each query.

    `inputs` is a dict of normalized `query` (B, 3, H, W) and `support` (B, K, 3, H, W), and uint8
    `support_masks` (B, K, H, W). The feature cache adds `query_feats` and `support_feats`, lists
    of (B, C, h, w) and (B, K, C, h, w), and omits the images that the model does not read.

    Args:
        refinement: the online refinement that `test_cfg=dict(refine=True)` turns on.
        zoom: a second pass over small objects, at test time.
        mask_refiner: post-processes the masks at test time.
        foreground_weight: in the loss. Above 1, it offsets the bias toward background that comes
            from seeing novel classes only as background.
        feature_memory_size: keep the features of this many recent inputs in memory, and the
            embeddings of a quarter as many queries.
    """

    task = "segmentation"
    default_preprocessor = "EpisodePreprocessor"
    adapter: Any = None
    """The `SupportAdapter`, in a segmentor that has one."""

    def __init__(
        self,
        refinement: dict | None = None,
        zoom: dict | None = None,
        mask_refiner: dict | None = None,
        foreground_weight: float = 1.0,
        test_cfg: dict | None = None,
        feature_memory_size: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if unknown := set(test_cfg or {}) - {"refine"}:
            raise InputError(f'model.test_cfg has no key "{unknown.pop()}". It takes "refine".')
        self.with_refinement = bool((test_cfg or {}).get("refine"))
        self.refinement = MODELS.build(refinement or {"type": "OnlineRefinement"})
        self.zoom: Any = zoom and MODELS.build(zoom)
        self.mask_refiner: Any = mask_refiner and MODELS.build(mask_refiner)
        self.foreground_weight = foreground_weight
        self.feature_memory = FeatureMemory(feature_memory_size) if feature_memory_size else None
        self.embedding_memory = self.feature_memory and FeatureMemory(feature_memory_size // 4)

    def get_source_size(self, input_size: int) -> int | None:
        """Return the long side, in pixels, at which test-time parts read the query, if any do."""
        parts = filter(None, [self.zoom, self.mask_refiner])
        return max((part.get_source_size(input_size) for part in parts), default=None)

    def extract_feat(self, images: Tensor, memory: FeatureMemory | None = None) -> FeatureBatch:
        """Run the backbone on the normalized (B, 3, H, W) images that are not in memory.

        `memory` is used if the model has none of its own.
        """
        if memory := self.feature_memory or memory:
            return FeatureBatch(memory.extract(self.backbone, images), images)
        return FeatureBatch(self.backbone(images), images)

    def extract_episodes(self, inputs: dict) -> tuple[FeatureBatch, list[Shot]]:
        """Return the queries' features and the K shots, from one backbone call per image shape."""
        query, support, masks = inputs.get("query"), inputs.get("support"), inputs["support_masks"]
        if "query_feats" in inputs:
            query_levels, support_levels = inputs["query_feats"], inputs["support_feats"]
        else:
            images = [inputs["query"], inputs["support"].flatten(0, 1)]
            if images[0].shape[1:] == images[1].shape[1:]:
                sizes, joined = list(map(len, images)), self.backbone(torch.cat(images))
                query_levels, levels = zip(*(level.split(sizes) for level in joined), strict=True)
            else:
                query_levels, levels = map(self.backbone, images)
            support_levels = [level.unflatten(0, masks.shape[:2]) for level in levels]
        shots = []
        for k in range(masks.shape[1]):
            shot_images = None if support is None else support[:, k]
            features = FeatureBatch([level[:, k] for level in support_levels], shot_images)
            shots.append(Shot(features, masks[:, k, None]))
        return FeatureBatch(list(query_levels), query), shots

    def embed(self, features: FeatureBatch) -> Any:
        """Compute what is the same whether an image is a query or a support."""
        return features

    def encode_support(self, embeddings: Sequence[Any], masks: Sequence[Tensor]) -> Any:
        """Compute all that `decode_query` needs of K shots, whose masks are (B, 1, H, W)."""
        raise NotImplementedError

    def decode_query(self, query: Any, support: Any) -> MaskPrediction:
        """Segment embedded queries, given the output of `encode_support`."""
        raise NotImplementedError

    def get_refined_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that online refinement updates."""
        raise NotImplementedError

    def encode_shots(self, shots: Sequence[Shot]) -> SupportClass:
        """Embed and encode one class's shots."""
        embeddings = [self.embed(shot.features) for shot in shots]
        return SupportClass(shots, self.encode_support(embeddings, [shot.mask for shot in shots]))

    def encode_decode(self, inputs: dict) -> MaskPrediction:
        """Segment each episode's query once, without the test-time parts."""
        query, shots = self.extract_episodes(inputs)
        return self.decode_query(self.embed(query), self.encode_shots(shots).encoding)

    def _forward(self, inputs: dict, data_samples: list | None = None) -> Tensor:
        """Return the foreground logits, (B, 1, h, w)."""
        return self.encode_decode(inputs).logits

    def loss(self, inputs: dict, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        """Return the losses against each sample's `gt_sem_seg`."""
        gt_masks = torch.stack([sample.gt_sem_seg.data for sample in data_samples]).to(self.device)
        return self.loss_by_feat(self.encode_decode(inputs), gt_masks)

    def loss_by_feat(self, prediction: MaskPrediction, gt_masks: Tensor) -> dict[str, Tensor]:
        """Cross-entropy of the main and the auxiliary logits against (B, 1, H, W) masks."""
        main, *auxiliary = (
            compute_cross_entropy(logits, gt_masks, self.foreground_weight)
            for logits in (prediction.logits, *prediction.auxiliary)
        )
        losses = {"loss_seg": main}
        return losses | {"loss_aux": torch.stack(auxiliary).mean()} if auxiliary else losses

    def predict(self, inputs: dict, data_samples: list[SegDataSample]) -> list[SegDataSample]:
        """Add `seg_logits` and `pred_sem_seg` at `ori_shape`, and `pred_presence`, on the CPU."""
        query, shots = self.extract_episodes(inputs)
        classes = [
            [self._prepare_episode([s.select(i) for s in shots], sample)]
            for i, sample in enumerate(data_samples)
        ]
        results = self.segment(query, data_samples, classes)
        for sample, (scores, presence) in zip(data_samples, results, strict=True):
            scores = resize(scores[None], sample.ori_shape[:2])[0]
            set_mask_prediction(sample, scores.cpu(), presence.cpu())
        return data_samples

    def _prepare_episode(self, shots: list[Shot], sample: SegDataSample) -> SupportClass:
        if not self.adapter:
            return self.encode_shots(shots)
        if "support_sources" not in sample:
            raise InputError(
                "model.adapter reads the whole support images. Set with_support_sources=True on "
                "the test dataset, or model.adapter=None."
            )
        sources = [SupportSource(*source) for source in sample.support_sources]
        return self.adapter(self, shots, sources, sample.img_shape[:2])

    def segment(
        self,
        query: FeatureBatch,
        data_samples: Sequence[SegDataSample],
        classes: Sequence[Sequence[SupportClass]],
        with_zoom: bool = True,
    ) -> list[tuple[Tensor, Tensor]]:
        """Segment query i for `classes[i]`: probabilities (classes, h, w), presence (classes,)."""
        predictions = [self._decode_classes(query.select(i), row) for i, row in enumerate(classes)]
        sources = []
        if self.zoom or self.mask_refiner:
            sources = [self._get_source(query, i, sample) for i, sample in enumerate(data_samples)]
        if self.zoom and with_zoom:
            self._apply_zoom(predictions, sources, classes, data_samples[0].img_shape[:2])
        results = []
        for index, row in enumerate(predictions):
            for k, support in enumerate(classes[index]):
                if support.adaptation:
                    row[k] = support.adaptation.fuse(row[k], query.select(index))
            scores = resolve_class_overlaps(row)
            if self.mask_refiner:
                scores = self.mask_refiner(sources[index], scores)
            results.append((scores, torch.cat([item.compute_presence() for item in row])))
        return results

    def _get_source(
        self, query: FeatureBatch, index: int, sample: SegDataSample
    ) -> list[np.ndarray]:
        if "source_imgs" in sample:
            return sample.source_imgs
        assert query.images is not None
        return [self.data_preprocessor.denormalize(query.images[index])]

    def _apply_zoom(
        self,
        predictions: list[list[MaskPrediction]],
        sources: Sequence[list[np.ndarray]],
        classes: Sequence[Sequence[SupportClass]],
        img_shape: tuple[int, int],
    ) -> None:
        """Update `predictions` in place. Crops are batched like the queries."""
        requests = []
        for i, row in enumerate(predictions):
            for k, prediction in enumerate(row):
                row[k] = self.zoom.upsample(prediction)
                # Out of its domain, the head is adapted to the support's scale only.
                adaptation = classes[i][k].adaptation
                if adaptation and adaptation.recentering.shift == 1:
                    continue
                if (box := self.zoom.select_crop(prediction)) is not None:
                    requests.append((i, k, box))
        for batch in split_batches(requests, len(predictions)):
            crops = [self.zoom.extract_crop(sources[i], box, img_shape) for i, _, box in batch]
            features = self.extract_feat(self.data_preprocessor.stack_images(crops))
            for index, (i, k, box) in enumerate(batch):
                (crop_prediction,) = self._decode_classes(features.select(index), [classes[i][k]])
                self.zoom.blend(predictions[i][k], box, crop_prediction)

    def _embed_query(self, query: FeatureBatch) -> Any:
        if not self.embedding_memory or query.images is None:
            return self.embed(query)
        return self.embedding_memory.get_or_compute(query.images, lambda _: [self.embed(query)])[0]

    def _decode_classes(
        self, query: FeatureBatch, classes: Sequence[SupportClass]
    ) -> list[MaskPrediction]:
        predictions, shared_embedding = [], cache(lambda: self._embed_query(query))
        for shots, encoding, adaptation in classes:
            features = adaptation.recentering.apply(query) if adaptation else query
            if self.with_refinement:
                predictions.append(self.refinement(self, features, shots))
            else:
                embedding = shared_embedding() if features is query else self.embed(features)
                predictions.append(self.decode_query(embedding, encoding))
        return predictions
