"""Hooks that report progress, and stop a run that has diverged."""

import time
from datetime import timedelta
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook

from wsod_fss.engine.run_state import create_divergence_error, get_model
from wsod_fss.registry import HOOKS
from wsod_fss.runtime.parallel import track_progress


@HOOKS.register_module()
class FiniteLossHook(Hook):
    """Stops all ranks at the first non-finite loss, before a checkpoint is saved."""

    priority = "HIGH"

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: dict) -> None:
        # Ranks may have different loss terms, so only the total is reduced.
        total = outputs["loss"].detach().clone()
        all_reduce(total)
        if not total.isfinite():
            names = [name for name, value in outputs.items() if not torch.isfinite(value)]
            raise create_divergence_error(runner, (names[1:] or ["the loss"])[0])


@HOOKS.register_module()
class TimeEstimateHook(Hook):
    """Logs the remaining time after `after_seconds` and, on a CPU, suggests `short_recipe`."""

    def __init__(self, short_recipe: str | None = None, after_seconds: float = 10) -> None:
        self.short_recipe, self.after_seconds = short_recipe, after_seconds
        self.loss_names: set[str] = set()
        self.start_iter, self.start_time, self.is_logged = 0, 0.0, False

    def before_train(self, runner: Any) -> None:
        if self.short_recipe and get_model(runner).data_preprocessor.device.type == "cpu":
            runner.logger.warning(
                f"This config is sized for GPUs. On a CPU, use configs/{self.short_recipe}."
            )

    def after_train_iter(self, runner: Any, outputs: dict, **unused: Any) -> None:
        # A new loss means that a stage has started. Its first step includes the warm-up.
        if not self.loss_names >= outputs.keys():
            self.loss_names |= outputs.keys()
            self.start_iter, self.start_time, self.is_logged = runner.iter, time.monotonic(), False
            return
        steps, seconds = runner.iter - self.start_iter, time.monotonic() - self.start_time
        remaining = runner.max_iters - runner.iter - 1
        if not self.is_logged and (seconds > self.after_seconds or steps >= min(50, remaining)):
            self.is_logged = True
            estimate = timedelta(seconds=round(remaining * seconds / steps))
            runner.logger.info(
                f"Time estimate: {estimate} for the remaining {remaining} iterations"
            )


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """Shows a progress bar during training."""

    def before_train(self, runner: Any) -> None:
        self.bar = track_progress(None, "Training", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Any, **unused: Any) -> None:
        self.bar.update()

    def after_train(self, runner: Any) -> None:
        self.bar.close()
