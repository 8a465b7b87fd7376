"""Applying `engine.schedulers` to a runner."""

import math
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import OptimWrapper, OptimWrapperDict

from wsod_fss.engine.run_state import get_batch_size
from wsod_fss.engine.schedulers import compute_lr_scale, stretch_schedule
from wsod_fss.registry import HOOKS


@HOOKS.register_module()
class ScheduleHook(ParamSchedulerHook):
    """Steps the schedulers, after stretching them over the run and completing `auto_scale_lr`.

    MMEngine scales the rate linearly, and without gradient accumulation, before any hook runs.
    """

    is_applied = False

    def before_run(self, runner: Any) -> None:
        """Reset the optimizer's rates, rescale them and rebuild the schedulers."""
        wrapper = runner.optim_wrapper
        is_single = isinstance(wrapper, OptimWrapper) and not isinstance(wrapper, OptimWrapperDict)
        if self.is_applied or not is_single:
            return
        self.is_applied = True
        for group in wrapper.param_groups:
            for key in [key for key in group if key.startswith("initial_")]:
                group[key.removeprefix("initial_")] = group.pop(key)
            if "betas" in group and "momentum" in group:
                group["betas"] = (group.pop("momentum"), group["betas"][1])
        self._scale_lr(runner)
        if configs := runner.cfg.get("param_scheduler"):
            configs = [configs] if isinstance(configs, dict) else configs
            epoch_length = math.ceil(len(runner.train_dataloader.dataset) / get_batch_size(runner))
            stretched = stretch_schedule(configs, runner.max_iters, epoch_length)
            runner.param_schedulers = runner.build_param_scheduler(stretched)

    @staticmethod
    def _scale_lr(runner: Any) -> None:
        if not (runner.auto_scale_lr or {}).get("enable"):
            return
        wrapper = runner.optim_wrapper
        linear_scale = get_batch_size(runner) / runner.auto_scale_lr["base_batch_size"]
        scale = compute_lr_scale(wrapper.optimizer, linear_scale * wrapper._accumulative_counts)
        if scale != linear_scale:
            runner.logger.info(f"For this optimizer and accumulation, the LR scale is {scale:.4g}.")
            for group in wrapper.optimizer.param_groups:
                group["lr"] *= scale / linear_scale
