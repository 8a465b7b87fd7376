"""A training loop whose every step depends only on the seed and the step's number."""

import math
from typing import Any

import torch
from mmengine.hooks import EMAHook
from mmengine.runner import BaseLoop, IterBasedTrainLoop
from mmengine.runner.utils import calc_dynamic_intervals
from torch.utils.data import DataLoader

from wsod_fss.datasets.samplers import ResumableSampler, SeededDataset, derive_seed
from wsod_fss.engine.run_state import get_checkpoint_hook
from wsod_fss.errors import InputError
from wsod_fss.registry import LOOPS
from wsod_fss.runtime.parallel import split_batches

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)


@LOOPS.register_module()
class ReproducibleLoop(IterBasedTrainLoop):
    """A resumed run equals an uninterrupted one, and does not load the samples that it skips.

    Args:
        max_iters, epochs: the run's length; `max_iters` takes precedence.
        val_interval: in iterations. Validation also runs after the last one.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: Any,
        max_iters: int | None = None,
        epochs: float | None = None,
        val_begin: int = 1,
        val_interval: int | None = None,
        dynamic_intervals: list[tuple[int, int]] | None = None,
    ) -> None:
        # The base class would start workers before a resumed run knows its iteration.
        BaseLoop.__init__(self, runner, dataloader)
        if not isinstance(self.dataloader.sampler, ResumableSampler):
            raise InputError(
                "ReproducibleLoop needs train_dataloader.sampler to be a ResumableSampler, with no "
                "batch_sampler. For other samplers, use IterBasedTrainLoop or EpochBasedTrainLoop."
            )
        self.batch_size = self.dataloader.batch_size * runner.world_size
        num_samples = (epochs or 1) * len(self.dataloader.dataset)
        self._max_iters = max_iters or math.ceil(num_samples / self.batch_size)
        self._max_epochs, self._epoch, self._iter, self.stop_training = 1, 0, 0, False
        self.val_begin, self.val_interval = val_begin, val_interval or self._max_iters
        intervals = calc_dynamic_intervals(self.val_interval, dynamic_intervals)
        self.dynamic_milestones, self.dynamic_intervals = intervals
        runner.visualizer.dataset_meta = getattr(self.dataloader.dataset, "metainfo", None)

    def run(self) -> Any:
        """Train, and return the model."""
        runner, loader = self.runner, self.dataloader
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        keys = loader.sampler.iterate_from(self._iter * self.batch_size)
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        sampler: Any = split_batches(keys, loader.batch_size)
        batches = iter(DataLoader(SeededDataset(loader.dataset), batch_sampler=sampler, **options))
        runner.model.train()
        while self._iter < self._max_iters and not self.stop_training:
            batch = next(batches)
            torch.manual_seed(derive_seed(runner.seed, runner.rank, self._iter))
            self.run_iter(batch)
            self._decide_current_val_interval()
            is_due = self._iter % self.val_interval == 0 or self._iter == self._max_iters
            if runner.val_loop is not None and is_due and self._iter >= self.val_begin:
                self._run_validation()
                runner.model.train()
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def _run_validation(self) -> None:
        """An unreadable validation file turns validation off, unless `save_best` needs it."""
        runner = self.runner
        try:
            runner.val_loop.run()
        except InputError as error:
            # With several ranks, the others are blocked in a collective operation.
            if runner.world_size > 1 or getattr(get_checkpoint_hook(runner), "save_best", None):
                raise
            runner.logger.warning(f"Validation is off. {str(error).splitlines()[-1]}")
            runner._val_loop = None
            if not runner.model.training:  # ValLoop has begun its epoch, and swapped in any EMA.
                for hook in (hook for hook in runner.hooks if isinstance(hook, EMAHook)):
                    hook.after_val_epoch(runner)
            runner.call_hook("after_val")
