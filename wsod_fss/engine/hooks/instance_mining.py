"""Supplying every training sample's instances: annotated, or mined from its tags."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.structures import InstanceData

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.datasets.pipelines import check_deterministic
from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.run_state import get_model
from wsod_fss.errors import InputError
from wsod_fss.models.detectors.base import get_input_scale
from wsod_fss.models.losses.tag_losses import compute_tag_weights
from wsod_fss.models.task_modules.dense_targets import estimate_box_masks
from wsod_fss.models.task_modules.instance_mining import ClassLocalizer
from wsod_fss.models.task_modules.map_directions import TokenImage
from wsod_fss.registry import HOOKS, MODELS
from wsod_fss.runtime.device import PRECISIONS
from wsod_fss.runtime.parallel import parallel_map, track_progress
from wsod_fss.serialization.saved_model import SavedModel


def select_balanced(tags: np.ndarray, count: int, preferred: Sequence[int] = ()) -> list[int]:
    """Select `count` rows of the (images, C) `tags`; the classes and the negatives take turns.

    A class's `preferred` rows come first, and every class gets at least one row.
    """
    order = np.random.default_rng(0).permutation(len(tags))
    order = order[np.argsort(~np.isin(order, preferred), kind="stable")]
    is_member = np.c_[tags == PRESENT, (tags != PRESENT).all(axis=1)][order]
    turns = np.where(is_member, is_member.cumsum(axis=0), len(tags) + 1).min(axis=1)
    return order[np.argsort(turns, kind="stable")[: max(count, (turns == 1).sum())]].tolist()


@HOOKS.register_module()
class InstanceMiningHook(Hook):
    """Fits the model's neck and mines instances before training, then adds `pseudo_instances`.

    A sample with `gt_instances` gets those. The result does not depend on the trained weights, so
    a resumed run computes it again.

    Args:
        miner: the config of an `InstanceMiner`.
        max_tokens: the miner is fitted on as many images as have this many tokens, which stay in
            memory, 1 KB each.
        max_class_images: the positive and the negative images that one class is fitted on.
        teacher, teacher_labels: a saved detector with the same backbone, and each class's label in
            it or -1. It locates the classes that it knows, unless they have annotated boxes.
        teacher_threshold: its boxes need this fraction of their class's best score in the image.
    """

    def __init__(
        self,
        miner: dict,
        max_tokens: int = 750_000,
        max_class_images: int = 200,
        teacher: str | None = None,
        teacher_labels: Sequence[int] = (),
        teacher_threshold: float = 0.67,
    ) -> None:
        self.miner = MODELS.build(miner)
        self.max_tokens, self.max_class_images = max_tokens, max_class_images
        self.teacher, self.teacher_labels = teacher, teacher_labels
        self.teacher_threshold = teacher_threshold
        self.instances: dict[str, InstanceData] = {}
        """By image path; `bboxes` are in feature locations."""

    def before_train(self, runner: Any) -> None:
        self.mine_instances(get_model(runner), runner.train_dataloader.dataset)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any) -> None:
        for sample in data_batch["data_samples"]:
            instances = self.instances[sample.img_path].clone()
            scale = get_input_scale(sample) / torch.tensor(instances.masks.shape[:0:-1] * 2)
            instances.bboxes = instances.bboxes * scale
            sample.pseudo_instances = instances

    def mine_instances(self, model: Any, dataset: Any) -> None:
        """Set `instances` for every image of `dataset`."""
        if not getattr(model, "neck", None):
            raise InputError("InstanceMiningHook needs WCCN with a WhiteningNeck as model.neck.")
        check_deterministic(dataset, type(self).__name__)
        self.model, self.cache = model, FeatureCache(model, dataset)
        infos = map(dataset.get_data_info, range(len(dataset)))
        indices = list({info["img_path"]: index for index, info in enumerate(infos)}.values())
        with self.cache.skip_decoding(), torch.random.fork_rng([]):
            torch.manual_seed(0)
            samples = [dataset[index]["data_samples"] for index in indices]
            tags = torch.stack([sample.gt_tags for sample in samples])
            mean_tokens = (
                np.mean([np.prod(x.img_shape) for x in samples]) / model.backbone.size_divisor**2
            )
            annotated = [row for row, sample in enumerate(samples) if "gt_instances" in sample]
            rows = select_balanced(tags.numpy(), int(self.max_tokens / mean_tokens), annotated)
            if not model.neck.is_fitted:
                self._fit_neck([indices[row] for row in rows[:200]])
            loaded = parallel_map(self._load_image, [indices[row] for row in rows])
            images = dict(zip(rows, track_progress(loaded, "Loading", len(rows)), strict=True))
            boxed = {k for row in annotated for k in samples[row].gt_instances.labels.tolist()}
            taught = {k: j for k, j in enumerate(self.teacher_labels) if j >= 0 and k not in boxed}
            teacher = self._build_teacher() if taught else None
            localizers = self._fit_localizers(list(images.values()), tags[rows], taught)
            for row, sample in enumerate(track_progress(samples, "Mining", len(samples))):
                image = images.pop(row, None) or self._load_image(indices[row])
                parts = self._list_annotations(sample, image, localizers)
                labels = set((sample.gt_tags == PRESENT).nonzero()[:, 0].tolist())
                for label in sorted(labels - {k for part in parts for k in part.labels.tolist()}):
                    if label in taught:
                        parts.append(self._run_teacher(teacher, indices[row], taught[label]))
                    else:
                        parts.append(localizers[label](image))
                    parts[-1].labels = torch.full((len(parts[-1]),), label)
                instances = InstanceData.cat(parts)
                # Where masks overlap, the model assigns a location to the first: the smallest.
                order = instances.masks.sum(dim=(1, 2)).argsort(stable=True)
                self.instances[sample.img_path] = instances[order]

    def _build_teacher(self) -> Any:
        precision = next(k for k, x in PRECISIONS.items() if x == self.model.backbone.dtype)
        return SavedModel.open(Path(str(self.teacher))).build(self.model.device, precision)

    def _extract_features(self, index: int) -> tuple[Any, DetDataSample]:
        batch = self.model.data_preprocessor(self.cache.collate([self.cache.dataset[index]]))
        return self.model.extract_feat(**batch), batch["data_samples"][0]

    @torch.no_grad()
    def _fit_neck(self, indices: list[int], num_tokens: int = 40_000) -> None:
        parts = []
        for index in indices:
            tokens = torch.cat(self._extract_features(index)[0].levels, dim=1)[0].flatten(1).T.cpu()
            parts.append(tokens[torch.randperm(len(tokens))[: num_tokens // len(indices)]])
        self.model.neck.fit(torch.cat(parts))

    @torch.no_grad()
    def _load_image(self, index: int) -> TokenImage:
        features, sample = self._extract_features(index)
        with self.model.autocast():
            tokens = self.model.neck(features).levels[0][0].permute(1, 2, 0).float().cpu()
        annotations = _project_boxes(sample, "gt_instances", tokens.shape[:2])
        return TokenImage(tokens.contiguous(), self.model.neck.scales.cpu(), annotations)

    def _fit_localizers(
        self, images: list[TokenImage], tags: torch.Tensor, skipped: Collection[int]
    ) -> dict[int, ClassLocalizer]:
        localizers, is_negative = {}, (tags != PRESENT) & (compute_tag_weights(tags) > 0)
        labels = (tags == PRESENT).any(dim=0).nonzero()[:, 0].tolist()
        labels = [label for label in labels if label not in skipped]
        for label in track_progress(labels, "Classes", len(labels)):
            positives, negatives = (
                [images[row] for row in mask.nonzero()[: self.max_class_images, 0]]
                for mask in (tags[:, label] == PRESENT, is_negative[:, label])
            )
            localizers[label] = self.miner.fit_class(label, positives, negatives)
        return localizers

    @torch.no_grad()
    def _run_teacher(self, teacher: Any, index: int, label: int) -> InstanceData:
        features = self._extract_features(index)[0]
        with teacher.autocast():
            output = teacher.predict_instances(features, [], torch.tensor([[0, label]]))
        boxes, scores = output.instances.bboxes.cpu().relu(), output.instances.scores.float().cpu()
        boxes = torch.minimum(boxes, features.get_box_scale(0))
        scores = scores / scores.max().clamp(min=1e-9) * (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        kept = scores >= self.teacher_threshold
        class_map = [*output.class_maps.values()][-1][0, label].float().cpu()
        masks = estimate_box_masks(boxes[kept], features.shapes[0], class_map)
        return InstanceData(bboxes=boxes[kept], masks=masks, scores=scores[kept])

    @staticmethod
    def _list_annotations(
        sample: DetDataSample, image: TokenImage, localizers: dict[int, ClassLocalizer]
    ) -> list[InstanceData]:
        """Return the sample's boxes, and its ignored boxes at a score of 0; both may be empty."""
        parts = []
        for name, score in [("gt_instances", 1.0), ("ignored_instances", 0.0)]:
            empty = InstanceData(bboxes=torch.zeros(0, 4), labels=torch.zeros(0, dtype=torch.long))
            parts.append(part := _project_boxes(sample, name, image.shape) or empty)
            part.masks = torch.zeros(len(part), *image.shape, dtype=torch.bool)
            part.scores = torch.full((len(part),), score)
        objects = parts[0]
        for label in objects.labels.unique().tolist():
            rows = objects.labels == label
            objects.masks[rows] = localizers[label].estimate_masks(image, objects.bboxes[rows])
        return parts


def _project_boxes(sample: DetDataSample, name: str, shape: Sequence[int]) -> InstanceData | None:
    """Return the sample's instances `name` in the locations of an (h, w) map, if it has them."""
    if name not in sample:
        return None
    scale = torch.tensor([*shape[::-1]] * 2) / torch.tensor(sample.ori_shape[::-1] * 2)
    return InstanceData(bboxes=sample.get(name).bboxes * scale, labels=sample.get(name).labels)
