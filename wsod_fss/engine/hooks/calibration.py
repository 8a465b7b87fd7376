"""Letting a model measure its training data before the first step."""

from typing import Any

from mmengine.hooks import Hook

from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.run_state import get_model
from wsod_fss.registry import HOOKS


@HOOKS.register_module()
class CalibrationHook(Hook):
    """Calls `model.calibrate(load_batch, num_samples)`, if the model has that method.

    `load_batch(i)` returns training sample i as a preprocessed batch, the same on every rank.
    """

    def before_train(self, runner: Any) -> None:
        model, dataset = get_model(runner), runner.train_dataloader.dataset
        if hasattr(model, "calibrate"):
            cache = FeatureCache(model, dataset)

            def load_batch(index: int) -> dict:
                return model.data_preprocessor(cache.collate([cache.load_sample(index)]))

            model.calibrate(load_batch, len(dataset))
