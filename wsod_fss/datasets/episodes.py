"""Few-shot episodes: a query, K supports and one class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from wsod_fss.annotations.episode_lists import Episode, read_episode_list
from wsod_fss.datasets.mask_sources import NUM_FOLDS, MaskSource
from wsod_fss.datasets.pipelines import build_pipeline, derive_support_pipeline
from wsod_fss.datasets.samplers import SAMPLE_SEED, derive_seed, seed_sample
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image, read_image_size
from wsod_fss.registry import DATASETS

MAX_CROP_ATTEMPTS = 10


@DATASETS.register_module()
class EpisodeDataset(BaseDataset):
    """Training samples the classes that `fold` keeps; `test_mode`, those that it holds out.

    An episode depends only on its index and a seed: `seed` in test mode, else the sampler's.
    Further arguments are those of MMEngine's `BaseDataset`.

    Args:
        source: the config of a `MaskSource`.
        support_pipeline: by default `pipeline` without its packing step.
        fold: None uses every class.
        episodes: their number; by default one for each (image, class).
        absent_share: the fraction of queries that lack the class. In test mode these are added
            after `episodes`, so that the others stay the same.
        min_area: objects of fewer pixels are neither queries nor supports.
        balance: repeat rare classes' episodes; 1 makes all classes equally frequent.
        skip_classes: names of classes to leave out.
        episode_list: a file that fixes the episodes; `{fold}` in its name is substituted.
        limit: keep only the first episodes.
        with_support_sources: add the whole support images and masks, for `model.adapter`.
    """

    def __init__(
        self,
        source: dict,
        pipeline: Sequence[dict],
        support_pipeline: Sequence[dict] | None = None,
        fold: int | None = None,
        shots: int = 1,
        episodes: int | None = None,
        absent_share: float = 0.0,
        min_area: int = 1,
        balance: float = 0.0,
        skip_classes: Sequence[str] = (),
        episode_list: str | None = None,
        limit: int | None = None,
        seed: int = 0,
        with_support_sources: bool = False,
        **kwargs: Any,
    ) -> None:
        if fold is not None and fold not in range(NUM_FOLDS):
            raise InputError(f"There is no fold {fold}. Use --fold 0 to {NUM_FOLDS - 1}.")
        for key in kwargs.keys() & {"data_root", "ann_file", "data_prefix"}:
            raise InputError(f"EpisodeDataset has no `{key}`. Set the paths in its `source`.")
        self.source_config, self.fold, self.shots, self.seed = source, fold, shots, seed
        self.episodes, self.episode_list, self.limit = episodes, episode_list, limit
        self.absent_share, self.min_area, self.balance = absent_share, min_area, balance
        self.skip_classes, self.with_support_sources = skip_classes, with_support_sources
        self.support_pipeline = build_pipeline(
            support_pipeline or derive_support_pipeline(pipeline)
        )
        super().__init__(pipeline=build_pipeline(pipeline).transforms, **kwargs)

    def load_data_list(self) -> list[dict]:
        """Index the source. Each entry is only an `episode_index`."""
        source: MaskSource = DATASETS.build(self.source_config)
        self.source, self._metainfo["classes"] = source, tuple(source.classes)
        self.description = f"{source.description}, fold {self.fold}, {self.shots}-shot"
        labels = [k for k, name in enumerate(source.classes, 1) if name not in self.skip_classes]
        if self.fold is not None:
            held_out = source.get_held_out_labels(self.fold)
            labels = [label for label in labels if (label in held_out) == self.test_mode]
        self.areas = source.compute_areas(set(labels))
        self._index_images()
        self.queries = self._read_list(labels) if self.episode_list else self._list_queries()
        # A list of whole episodes runs once; a list of queries is cycled, with new supports.
        count = (
            len(self.queries) if self.queries[0].supports else self.episodes or len(self.queries)
        )
        self.num_present_episodes = count = min(count, self.limit or count)
        count += round(count * self.absent_share) if self.test_mode else 0
        print_log(f"{count} episodes from {self.description}", "current")
        return [{"episode_index": index} for index in range(count)]

    def _index_images(self) -> None:
        by_label, names = defaultdict(list), self.source.classes
        for (img_id, label), area in sorted(self.areas.items()):
            if area >= self.min_area:
                by_label[label].append(img_id)
        self.ids_by_label = {k: ids for k, ids in by_label.items() if len(ids) > self.shots}
        if not self.ids_by_label:
            raise InputError(
                f"{self.source.description}: no class of this fold has {self.shots + 1} images. "
                "Use fewer --shots, or more data."
            )
        self.used_classes = [names[label - 1] for label in sorted(self.ids_by_label)]
        if scarce := [names[label - 1] for label in by_label if label not in self.ids_by_label]:
            print_log(f"Too few images for {self.shots}-shot episodes: {scarce}", "current")
        # Any image can be a negative query in testing. Training keeps to its own classes' images.
        self.img_ids = sorted(self.source.img_ids if self.test_mode else {i for i, _ in self.areas})
        self.shapes = {i: read_image_size(self.source.get_image_path(i)) for i in self.img_ids}

    def _list_queries(self) -> list[Episode]:
        generator = np.random.default_rng(self.seed)
        if self.test_mode and self.source.is_sampled_by_class:
            count = self.episodes or sum(map(len, self.ids_by_label.values()))
            labels = np.resize(generator.permutation(sorted(self.ids_by_label)), count).tolist()
            pools = [self.ids_by_label[label] for label in labels]
            return [
                Episode(ids[generator.integers(len(ids))], (), label)
                for ids, label in zip(pools, labels, strict=True)
            ]
        most = max(map(len, self.ids_by_label.values()))
        queries = [
            Episode(img_id, (), label)
            for label, ids in self.ids_by_label.items()
            for img_id in ids * round((most / len(ids)) ** self.balance)
        ]
        return [queries[index] for index in generator.permutation(len(queries))]

    def _read_list(self, labels: list[int]) -> list[Episode]:
        path = Path(str(self.episode_list).format(fold=self.fold))
        episodes = read_episode_list(path)
        for number, episode in enumerate(episodes, 1):
            location = f"{path}, episode {number}"
            if episode.label not in labels:
                raise InputError(
                    f"{location}: class {episode.label} is not in this fold. Set --fold."
                )
            if episode.supports and len(episode.supports) != self.shots:
                raise InputError(f"{location}: use --shots {len(episode.supports)} with this list.")
            for img_id in (episode.query, *episode.supports):
                if (img_id, episode.label) not in self.areas:
                    raise InputError(
                        f'{location}: "{img_id}" has no such mask in {self.source.description}. '
                        "This list needs the full dataset."
                    )
        return episodes

    def sample_episode(self, index: int, seed: int | None = None) -> Episode:
        """Draw the supports, and perhaps a negative query, of episode `index`."""
        generator = np.random.default_rng(derive_seed(self.seed, index) if seed is None else seed)
        query, supports, label = astuple(self.queries[index % len(self.queries)])
        if not supports:
            others = [img_id for img_id in self.ids_by_label[label] if img_id != query]
            supports = tuple(others[i] for i in generator.permutation(len(others))[: self.shots])
        if self.test_mode:
            is_absent = index >= self.num_present_episodes
        else:
            is_absent = generator.random() < self.absent_share
        if is_absent:
            shuffled = (self.img_ids[i] for i in generator.permutation(len(self.img_ids)))
            negatives = (img_id for img_id in shuffled if (img_id, label) not in self.areas)
            query = next((i for i in negatives if self.source.is_annotated(i, label)), query)
        return Episode(query, supports, label)

    def prepare_data(self, idx: int) -> Any:
        """Run `support_pipeline` on each shot, then `pipeline` on the query."""
        index = self.get_data_info(idx)["episode_index"]
        seed = derive_seed(self.seed, index) if self.test_mode else SAMPLE_SEED.get()
        if seed is None:  # MMEngine's own loops seed only the global generators.
            seed = int(np.random.randint(1 << 31))
        query, supports, label = astuple(self.sample_episode(index, seed))
        with seed_sample(seed):
            shots = [self._load_support(img_id, label, seed) for img_id in supports]
            results = self._load_sample(query, label, seed)
            if self.test_mode:
                results["ori_gt_seg_map"] = results.pop("gt_seg_map")
                results["seg_fields"] = []
            if self.with_support_sources:
                results["support_sources"] = [self._load_source(i, label) for i in supports]
            results.update(supports=shots, class_index=label - 1, img_id=f"{index:05d}")
            return self.pipeline(results | {"is_class_absent": (query, label) not in self.areas})

    def _load_source(self, img_id: str, label: int) -> tuple[np.ndarray, np.ndarray]:
        rgb = read_image(self.source.get_image_path(img_id))
        return rgb[..., ::-1].copy(), self.source.load_mask(img_id, label).astype(np.uint8)

    def _load_support(self, img_id: str, label: int, seed: int) -> dict:
        sample = self._load_sample(img_id, label, seed)
        for _ in range(MAX_CROP_ATTEMPTS):  # A random crop can miss the object.
            results = self.support_pipeline(dict(sample))
            if (results["gt_seg_map"] == 1).any():
                break
        return results

    def _load_sample(self, img_id: str, label: int, seed: int) -> dict:
        path, mask = self.source.get_image_path(img_id), self.source.load_mask(img_id, label)
        if mask.shape != self.shapes[img_id]:
            raise InputError(
                f"{path} is {self.shapes[img_id]} (height, width), but its mask is {mask.shape}. "
                "Restore the one that was resized."
            )
        return {
            "img_path": str(path),
            "ori_shape": mask.shape,
            "gt_seg_map": mask,
            "seg_fields": ["gt_seg_map"],
            "episode_seed": seed,
        }
