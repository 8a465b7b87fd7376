"""Serving a runner's batches from the feature cache."""

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook

from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.run_state import get_batch_size, get_model
from wsod_fss.registry import HOOKS


@HOOKS.register_module()
class FeatureCacheHook(Hook):
    """With `model.cache_features`, fills the cache, then replaces images by their features."""

    priority = "ABOVE_NORMAL"

    def __init__(self) -> None:
        self.caches: dict[str, FeatureCache] = {}
        self.contexts = {mode: ExitStack() for mode in ("train", "val", "test")}

    def _start(self, runner: Any, mode: str) -> None:
        dataset = getattr(runner, f"{mode}_dataloader").dataset
        cache = self.caches[mode] = FeatureCache(get_model(runner), dataset)
        if getattr(cache.model, "cache_features", False) and not cache.is_enabled:
            runner.logger.warning(
                f"model.cache_features is off for {mode}_dataloader: it needs model.pretrained, "
                "and a pipeline of only loading, one crop, ResizeToMultiple, RandomFlip and "
                "packing."
            )
        # A run of less than one epoch computes only the features that it uses.
        remaining = mode == "train" and (runner.max_iters - runner.iter) * get_batch_size(runner)
        if mode != "train" or remaining >= len(dataset):
            cache.fill()
        self.contexts[mode].enter_context(cache.skip_decoding())

    def _before_iter(self, runner: Any, batch_idx: int, data_batch: Any, mode: str) -> None:
        self.caches[mode].add_features(data_batch)

    def before_train(self, runner: Any) -> None:
        self._start(runner, "train")

    def before_val(self, runner: Any) -> None:
        self._start(runner, "val")

    def before_test(self, runner: Any) -> None:
        self._start(runner, "test")

    def after_train(self, runner: Any) -> None:
        self.contexts["train"].close()

    def after_val(self, runner: Any) -> None:
        self.contexts["val"].close()

    def after_test(self, runner: Any) -> None:
        self.contexts["test"].close()
