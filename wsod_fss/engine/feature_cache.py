"""A frozen backbone's features on disk."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor

from wsod_fss.datasets.pipelines import get_cacheable_loader
from wsod_fss.datasets.samplers import derive_seed, seed_sample
from wsod_fss.datasets.transforms.loading import TransformedImage
from wsod_fss.datasets.wrappers import list_leaf_datasets
from wsod_fss.errors import InputError
from wsod_fss.fileio.cache import ArrayCache, get_cache_directory
from wsod_fss.fileio.weights import pin_weights
from wsod_fss.runtime.device import get_default_batch_size
from wsod_fss.runtime.parallel import group_indices, run_on_all_ranks, split_batches
from wsod_fss.serialization.configs import normalize_config

MIN_FREE_BYTES = 1 << 28


class FeatureCache:
    """Supplies the features of a dataset's batches, keyed by image content and geometry.

    Attributes:
        is_enabled: the model sets `cache_features`, its backbone is frozen and pretrained, and
            every pipeline is cacheable. If not, batches pass unchanged.
    """

    def __init__(self, model: Any, dataset: Any) -> None:
        self.model, self.dataset = model, dataset
        is_supported = bool(getattr(model, "cache_features", 0) and model.backbone.frozen_network)
        self.loaders: dict[str, list] = {"pipeline": [], "support_pipeline": []}
        for leaf in list_leaf_datasets(dataset) if is_supported else []:
            for name in self.loaders.keys() & vars(leaf):
                self.loaders[name].append(get_cacheable_loader(getattr(leaf, name)))
        self.is_enabled = is_supported and all(map(all, self.loaders.values()))
        if self.is_enabled:
            backbone, preprocessor = model.backbone, model.data_preprocessor
            settings = [normalize_config(backbone.config), pin_weights(backbone.pretrained)["hash"]]
            settings += [str(backbone.dtype), preprocessor.mean.tolist(), preprocessor.std.tolist()]
            settings += [] if preprocessor.bgr_to_rgb else ["BGR"]
            self.store = ArrayCache(get_cache_directory("features", settings))

    @contextmanager
    def skip_decoding(self, keep_needed: bool = True) -> Iterator[None]:
        """Inside this context the dataset decodes only the images that the model's heads read."""
        changed = []
        if self.is_enabled:
            model = self.model
            crops_query = model.task == "segmentation" and model.get_source_size(1) is not None
            needed = {
                "pipeline": model.needs_images or crops_query,
                "support_pipeline": model.needs_images and model.with_refinement,
            }
            for name, loaders in self.loaders.items():
                if not (keep_needed and needed[name]):
                    changed += [loader for loader in loaders if loader.decodes]
        for loader in changed:
            loader.decodes = False
        try:
            yield
        finally:
            for loader in changed:
                loader.decodes = True

    def load_sample(self, index: int) -> dict:
        """Return the dataset's sample `index`, with randomness that depends only on `index`."""
        with seed_sample(derive_seed(0, index)):
            return self.dataset[index]

    def collate(self, samples: Sequence[dict]) -> dict:
        """Collate samples, and add their features."""
        return self.add_features(pseudo_collate(samples))

    def add_features(self, batch: dict) -> dict:
        """Put the features into `batch["inputs"]`, in place; missing entries are computed."""
        if not self.is_enabled:
            return batch
        samples = batch["data_samples"]
        levels = self._load_levels([sample.transformed_image for sample in samples])
        if self.model.task == "detection":
            batch["inputs"] = {"feats": levels}
            return batch
        supports = [image for sample in samples for image in sample.transformed_supports]
        support_levels = map(_stack_level, self._load_levels(supports))
        batch["inputs"]["query_feats"] = list(map(_stack_level, levels))
        batch["inputs"]["support_feats"] = [
            x.unflatten(0, (len(samples), -1)) for x in support_levels
        ]
        return batch

    def _load_levels(self, images: Sequence[TransformedImage]) -> list[list[Tensor]]:
        """`result[level][image]` is (C, h, w), on the CPU."""
        keys = [image.compute_key() for image in images]
        entries: list = list(map(self.store.get, keys))
        missing = [index for index, entry in enumerate(entries) if entry is None]
        for group in group_indices(images[index].shape for index in missing):
            indices = [missing[position] for position in group]
            computed = self._compute([(keys[i], images[i]) for i in indices])
            for index, entry in zip(indices, computed, strict=True):
                entries[index] = entry
        dtype = self.model.backbone.dtype
        return [
            [torch.from_numpy(entry[str(level)]).view(dtype).permute(2, 0, 1) for entry in entries]
            for level in range(len(entries[0]))
        ]

    def _compute(self, items: Sequence[tuple[str, TransformedImage]]) -> list[dict]:
        """Store each (key, image)'s levels as the bytes of (h, w, C), since NumPy has no bf16."""
        inputs = self.model.data_preprocessor.stack_images([image.load() for _, image in items])
        levels = [
            level.permute(0, 2, 3, 1).contiguous().cpu() for level in self.model.backbone(inputs)
        ]
        entries = []
        for index, (key, _) in enumerate(items):
            entries.append(
                {str(k): x[index].view(torch.uint8).numpy() for k, x in enumerate(levels)}
            )
            self.store.put(key, entries[-1])
        return entries

    def fill(self) -> None:
        """Compute the features of one pass over the dataset, on every core and rank."""
        if not self.is_enabled:
            return
        images: dict[TransformedImage, None] = {}
        with self.skip_decoding(keep_needed=False):
            for sample in (self.load_sample(i)["data_samples"] for i in range(len(self.dataset))):
                used = [sample.transformed_image, *sample.get("transformed_supports", [])]
                images.update(dict.fromkeys(used))
        ordered, batch_size = list(images), get_default_batch_size(self.model.device)
        if missing := dict.fromkeys(x for x in ordered if x.compute_key() not in self.store):
            self._check_free_space(list(missing))
        # Every rank splits the same list, whatever the others have stored meanwhile.
        groups = group_indices(image.shape for image in ordered)
        batches = [batch for group in groups for batch in split_batches(group, batch_size)]

        def compute_missing(indices: list[int]) -> None:
            # A missing image's key is computed again, as its file may change during a long pass.
            items = [(x.compute_key(), x) for i in indices if (x := ordered[i]) in missing]
            if todo := [item for item in items if item[0] not in self.store]:
                self._compute(todo)

        run_on_all_ranks(compute_missing, batches, "Features")

    def _check_free_space(self, missing: Sequence[TransformedImage]) -> None:
        areas = [image.shape[0] * image.shape[1] for image in missing]
        (entry,) = self._compute([(missing[0].compute_key(), missing[0])])
        required = sum(array.nbytes for array in entry.values()) * sum(areas) / areas[0]
        free = shutil.disk_usage(self.store.directory).free
        if required + MIN_FREE_BYTES > free:
            raise InputError(
                f"{self.store.directory}: the features need {required / 1e9:.1f} GB, but "
                f"{free / 1e9:.1f} GB are free. Free some space (`wsod-fss cache --clear`), set "
                "WSOD_FSS_CACHE to another disk, or set model.cache_features=False."
            )


def _stack_level(maps: Sequence[Tensor]) -> Tensor:
    if len({item.shape for item in maps}) > 1:
        raise InputError(
            "The images of a batch of episodes differ in shape. Resize them to one size."
        )
    return torch.stack([item.permute(1, 2, 0) for item in maps]).permute(0, 3, 1, 2)
