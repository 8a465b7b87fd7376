"""The pass, part-way through training, that replaces WCCN's pseudo instances with refined ones."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.structures import InstanceData

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.datasets.copy_paste import CopyPasteGenerator
from wsod_fss.datasets.pipelines import check_deterministic
from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.run_state import get_checkpoint_hook, get_model
from wsod_fss.errors import InputError
from wsod_fss.fileio.cache import ArrayCache
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.models.detectors.base import get_input_scale
from wsod_fss.models.task_modules.instances import filter_by_relative_score
from wsod_fss.registry import HOOKS, MODELS
from wsod_fss.runtime.parallel import parallel_map, run_on_all_ranks, track_progress
from wsod_fss.structures import PSEUDO_MASK_SIZE


def get_pseudo_label_directory(work_dir: str, weights_hash: str) -> Path:
    """Return the directory of the pass that the weights with this hash began."""
    return Path(work_dir) / "pseudo_labels" / weights_hash[:24]


def _compute_key(sample: DetDataSample) -> str:
    return hash_json([sample.transformed_image.compute_key(), (sample.gt_tags == PRESENT).tolist()])


def _set_pseudo_instances(sample: DetDataSample, instances: InstanceData) -> DetDataSample:
    instances.bboxes = instances.bboxes * get_input_scale(sample)
    sample.pseudo_instances = instances
    return sample


@HOOKS.register_module()
class PseudoLabelHook(Hook):
    """Labels the training set with the model, then adds `pseudo_instances` to every later sample.

    Labels are stored image by image in WORK/pseudo_labels, so an interrupted pass loses none.
    Several of these hooks may follow each other; each pass replaces the one before.

    Args:
        refiner: confirms or redraws the detector's boxes.
        start: the fraction of training after which the pass runs.
        relative_score_threshold: refine the boxes that score this fraction of their class's best.
        copy_paste_ratio: copy-paste images to compose for each training image. Every second
            sample of a batch then gets one as `copy_paste`.
        max_copy_paste: their features stay in memory, 1.2 MB each with DINOv2-S in bf16.
    """

    priority = "LOWEST"  # After the scheduler's step, as it saves a checkpoint.

    def __init__(
        self,
        refiner: dict,
        start: float = 0.5,
        relative_score_threshold: float = 0.6,
        copy_paste_ratio: float = 0.25,
        max_copy_paste: int = 1200,
    ) -> None:
        if not 0 <= start < 1:
            raise InputError(f"PseudoLabelHook's start is {start}. Use a fraction below 1.")
        self.refiner_config, self.start, self.threshold = refiner, start, relative_score_threshold
        self.copy_paste_ratio, self.max_copy_paste = copy_paste_ratio, max_copy_paste
        self.weights_hash: str | None = None
        self.copy_paste_samples: list[DetDataSample] = []

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        meta = checkpoint.get("meta", {})
        if runner._resume and meta.get("iter", 0) >= self.start * runner.max_iters:
            self.weights_hash = meta.get("pseudo_labels")

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self._is_active(runner):
            checkpoint["meta"]["pseudo_labels"] = self.weights_hash

    def _is_active(self, runner: Any) -> bool:
        hooks = [hook for hook in runner.hooks if isinstance(hook, PseudoLabelHook)]
        is_replaced = any(hook.weights_hash and hook.start > self.start for hook in hooks)
        return self.weights_hash is not None and not is_replaced

    def before_train(self, runner: Any) -> None:
        self.model, self.dataset = get_model(runner), runner.train_dataloader.dataset
        if not hasattr(self.model, "localize_tags"):
            raise InputError(f"PseudoLabelHook needs WCCN, not {type(self.model).__name__}.")
        check_deterministic(self.dataset, type(self).__name__)
        has_regressor = hasattr(self.model.proposal_head, "voting")
        if self.copy_paste_ratio and not (self.model.backbone.is_frozen and has_regressor):
            raise InputError(
                "Copy-paste needs a frozen backbone and a VotingProposalHead. Or set "
                "PseudoLabelHook's copy_paste_ratio=0."
            )
        # Built now, so that a missing extra or download fails before training starts.
        self.refiner = MODELS.build(self.refiner_config)
        if self._is_active(runner) and runner.iter < runner.max_iters:
            self._run_pass(runner)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any) -> None:
        if not self._is_active(runner):
            return
        samples = data_batch["data_samples"]
        for sample in samples:
            if not ("gt_instances" in sample and "pseudo_instances" in sample):  # Annotated.
                _set_pseudo_instances(sample, self._load_instances(sample))
        if self.copy_paste_samples:
            indices = torch.randint(len(self.copy_paste_samples), (max(len(samples) // 2, 1),))
            for sample, index in zip(samples[::2], indices.tolist(), strict=False):
                sample.copy_paste = self.copy_paste_samples[index]

    def after_train_iter(self, runner: Any, **unused: Any) -> None:
        is_due = self.start * runner.max_iters <= runner.iter + 1 < runner.max_iters
        if is_due and not self.weights_hash:
            self.weights_hash = self._hash_weights()
            if (hook := get_checkpoint_hook(runner)) and not hook.by_epoch:
                hook._save_checkpoint(runner)
            self._run_pass(runner)

    def _hash_weights(self) -> str:
        digest = hashlib.sha256()
        for weight in self.model.state_dict().values():
            digest.update(weight.cpu().contiguous().numpy())
        return digest.hexdigest()

    def _run_pass(self, runner: Any) -> None:
        for hook in runner.hooks:
            if isinstance(hook, PseudoLabelHook):
                hook.copy_paste_samples = []
        cache = FeatureCache(self.model, self.dataset)
        samples = [self.dataset[index]["data_samples"] for index in range(len(self.dataset))]
        self.store = ArrayCache(get_pseudo_label_directory(runner.work_dir, str(self.weights_hash)))
        is_complete = all(self.store.get(_compute_key(sample)) for sample in samples)
        if not is_complete and (current := self._hash_weights()) != self.weights_hash:
            runner.logger.warning(
                f"{self.store.directory} lacks pseudo labels, and the weights that made them were "
                "deleted. The current weights label the data again, so the result will differ."
            )
            self.weights_hash = current
            self.store = ArrayCache(get_pseudo_label_directory(runner.work_dir, current))

        def label_if_missing(index: int) -> None:
            if self.store.get(key := _compute_key(samples[index])) is None:
                instances = self._label_image(cache.collate([self.dataset[index]]))
                entry = {name: instances[name].numpy() for name in ("labels", "scores")}
                masks = np.packbits(instances.masks.numpy(), axis=2)
                self.store.put(key, entry | {"boxes": instances.bboxes.numpy(), "masks": masks})

        self.model.eval()
        run_on_all_ranks(label_if_missing, range(len(samples)), "Pseudo labels")
        self.copy_paste_samples = self._compose_samples(runner, samples)
        self.model.train()

    def _load_instances(self, sample: DetDataSample) -> InstanceData:
        entry: Any = self.store.get(_compute_key(sample))
        entry["masks"] = np.unpackbits(entry["masks"], axis=2).view(bool)
        entry["bboxes"] = entry.pop("boxes")
        return InstanceData(**{name: torch.from_numpy(array) for name, array in entry.items()})

    @torch.no_grad()
    def _label_image(self, batch: dict) -> InstanceData:
        (sample,) = batch["data_samples"]
        present = sample.gt_tags == PRESENT
        if not present.any():
            empty, masks = torch.zeros(0), torch.zeros(0, PSEUDO_MASK_SIZE, PSEUDO_MASK_SIZE).bool()
            return InstanceData(
                bboxes=empty.view(0, 4), labels=empty.long(), scores=empty, masks=masks
            )
        size = self.refiner.image_size
        image = size and replace(sample.transformed_image, shape=(size, size)).load()
        with self.model.autocast():
            features = self.model.extract_feat(**self.model.data_preprocessor(batch))
            maps, instances = self.model.localize_tags(features, present[None])
            instances = filter_by_relative_score(instances.cpu(), self.threshold)
            instances.bboxes = (instances.bboxes / features.get_box_scale(0)).clamp(0, 1)
            return self.refiner(maps[0], instances.to(self.model.device), image)

    def _compose_samples(self, runner: Any, samples: list[DetDataSample]) -> list[DetDataSample]:
        count = min(round(self.copy_paste_ratio * len(samples)), self.max_copy_paste)
        if not count:
            return []
        generator = CopyPasteGenerator(
            [sample.transformed_image for sample in samples],
            lambda index: self._load_instances(samples[index]),
            self.model.backbone.size_divisor,
            runner.seed,
        )

        @torch.no_grad()
        def compose(index: int) -> DetDataSample:
            image, instances = generator(index)
            levels = self.model.backbone(self.model.data_preprocessor.stack_images([image]))
            sample = DetDataSample(metainfo={"img_shape": image.shape[:2]})
            sample.feats = [level[0] for level in levels]
            return _set_pseudo_instances(sample, instances)

        shard = range(runner.rank, count if generator.pools else 0, runner.world_size)
        return list(track_progress(parallel_map(compose, shard), "Copy-paste", len(shard)))
