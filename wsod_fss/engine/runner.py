"""MMEngine's runner, plus device selection, gloo on CPUs, and safe, strict checkpoints."""

import logging
import os
import re
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.dist import is_distributed, master_only
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import BaseLoop, IterBasedTrainLoop
from torch import nn

from wsod_fss import __version__
from wsod_fss.datasets.wrappers import list_leaf_datasets
from wsod_fss.engine.resuming import resume_run
from wsod_fss.engine.run_state import get_checkpoint_hook, get_model, list_run_checkpoints
from wsod_fss.errors import InputError
from wsod_fss.models.base import BackboneModel
from wsod_fss.registry import MODELS
from wsod_fss.runtime.device import choose_device, choose_precision
from wsod_fss.serialization.checkpoints import load_weights_strictly, write_checkpoint
from wsod_fss.serialization.saved_model import SavedModel

SLURM_VARIABLES = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_NTASKS",
    "LOCAL_RANK": "SLURM_LOCALID",
}
# Added to the `default_hooks` of a config that does not inherit configs/_base_/runtime.py.
REQUIRED_HOOKS = {
    "param_scheduler": {"type": "wsod_fss.ScheduleHook"},
    "feature_cache": {"type": "wsod_fss.FeatureCacheHook"},
    "calibration": {"type": "wsod_fss.CalibrationHook"},
    "export": {"type": "wsod_fss.ModelExportHook"},
}
_STOCK_HOOKS = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


class Runner(mmengine.runner.Runner):
    """Reads `device`, `precision` and `keep_checkpoints` from the config too."""

    _has_loaded: bool

    def __init__(self, **arguments: Any) -> None:
        # Two runners started in one second would otherwise share a scope and a logger.
        name = arguments.get("experiment_name") or "run"
        arguments["experiment_name"] = f"{name}_{uuid.uuid4().hex[:6]}"
        hooks = REQUIRED_HOOKS | dict(arguments.get("default_hooks") or {})
        if hooks["export"] is None:
            raise InputError("default_hooks.export writes the model, so it cannot be None.")
        # MMEngine accepts None only for its own default hooks.
        arguments["default_hooks"] = {
            key: hook for key, hook in hooks.items() if hook is not None or key in _STOCK_HOOKS
        }
        try:
            super().__init__(**arguments)
            self._set_checkpoint_retention()
        except BaseException:
            self.close()
            raise

    def _set_checkpoint_retention(self) -> None:
        hook = get_checkpoint_hook(self)
        self.keep_checkpoints = self.cfg.get(
            "keep_checkpoints", hook.max_keep_ckpts if hook else -1
        )
        if not isinstance(self.keep_checkpoints, int) or not self.keep_checkpoints:
            raise InputError("keep_checkpoints and max_keep_ckpts take a count, or -1 to keep all.")
        if hook:
            hook.max_keep_ckpts = -1  # The hook would delete a checkpoint before saving the next.

    def setup_env(self, env_cfg: dict) -> None:
        is_joining = self.distributed and not is_distributed()
        if is_joining:
            if ("SLURM_PROCID" if self.launcher == "slurm" else "RANK") not in os.environ:
                raise InputError(f"--launcher {self.launcher} needs torchrun or srun to start it.")
            if self.launcher == "slurm":
                os.environ.update(
                    {key: os.environ[slurm] for key, slurm in SLURM_VARIABLES.items()}
                )
        self.device = choose_device(self.cfg.get("device"))
        if is_joining:  # MMEngine's own setup assumes CUDA.
            options = {"backend": "nccl", **env_cfg.get("dist_cfg", {})}
            if self.device.type != "cuda" and options["backend"] == "nccl":
                options["backend"] = "gloo"
            if "timeout" in options:
                options["timeout"] = timedelta(seconds=options["timeout"])
            torch.distributed.init_process_group(**options)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        super().setup_env(env_cfg)

    def _log_env(self, env_cfg: dict) -> None:
        """MMEngine's version runs compilers, and prints the whole config, which is saved anyway."""
        # MMEngine's checkpoint hook warns about its own use of these classes.
        self.logger.addFilter(lambda record: not re.search("FileClient|HardDisk", str(record.msg)))

    def get_hooks_info(self) -> str:
        return ", ".join(type(hook).__name__ for hook in self.hooks)

    def dump_config(self) -> None:
        """Deferred to `load_or_resume`, so that testing or a refused resume overwrites nothing."""

    def build_visualizer(self, visualizer: Any = None) -> Any:
        """Visualizers are shared by name, so a second run would log to the first's directory."""
        if isinstance(visualizer, dict):
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def build_model(self, model: Any) -> nn.Module:
        inner = model.get("module", model)
        requested = self.cfg.get("precision") or inner.get("precision", "auto")
        self.precision = choose_precision(requested, self.device)
        with MODELS.switch_scope_and_registry(inner.get("_scope_")) as registry:
            model_class = (
                registry.get(inner["type"]) if isinstance(inner["type"], str) else inner["type"]
            )
        if isinstance(model_class, type) and issubclass(model_class, BackboneModel):
            inner["precision"] = self.precision
        elif model_class and requested not in ("auto", "fp32"):
            raise InputError(
                f"--precision {requested} has no effect on {inner['type']}. On CUDA, set "
                "optim_wrapper.type=AmpOptimWrapper."
            )
        else:
            self.precision = "fp32"
        self.logger.info(
            f"wsod_fss {__version__}, torch {torch.__version__}: {self.world_size} x "
            f"{self.device.type}, {self.precision}, seed {self.seed}"
        )
        return super().build_model(model)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        model.to(self.device)
        if isinstance(model, BackboneModel):
            nn.Module.to(model, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self._train_loop is None or not self.distributed:
            if model_wrapper_cfg and self._train_loop is not None:
                raise InputError("model_wrapper_cfg has no effect without --launcher. Remove it.")
            return revert_sync_batchnorm(model)
        if implementation := self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, implementation)
        config = {"type": "MMDistributedDataParallel", **(model_wrapper_cfg or {})}
        defaults: dict = {"module": model}
        if "DistributedDataParallel" in str(config["type"]):
            defaults["device_ids"] = [self.device] if self.device.type == "cuda" else None
            # Later stages start late, and an image without tags has no boxes.
            defaults["find_unused_parameters"] = self.cfg.get("find_unused_parameters", True)
            defaults["broadcast_buffers"] = False
        return MODEL_WRAPPERS.build(config, default_args=defaults)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict):
            names = [name for name, x in get_model(self).named_parameters() if x.requires_grad]
            for key in (optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys", {}):
                if not any(key in name for name in names):
                    raise InputError(
                        f'paramwise_cfg.custom_keys "{key}" matches no trainable parameter. '
                        "Remove it."
                    )
            if self.precision == "fp16":  # For its loss scaling.
                optim_wrapper = {**optim_wrapper, "type": "AmpOptimWrapper"}
        return super().build_optim_wrapper(optim_wrapper)

    def build_val_loop(self, loop: Any) -> Any:
        """Validation only logs, so training goes on without it if its data is unusable."""
        try:
            loop = super().build_val_loop(loop)
            datasets = self.train_dataloader.dataset, loop.dataloader.dataset
            leaves = [list_leaf_datasets(dataset)[0] for dataset in datasets]
            if len({getattr(leaf, "fold", None) for leaf in leaves}) > 1:
                raise InputError("val_dataloader has another fold than train_dataloader.")
            is_detector = getattr(get_model(self), "task", None) == "detection"
            if is_detector and len({tuple(item.metainfo["classes"]) for item in datasets}) > 1:
                raise InputError("val_dataloader has other classes than train_dataloader.")
        except (InputError, OSError) as error:
            if getattr(get_checkpoint_hook(self), "save_best", None):
                raise
            self.logger.warning(f"Validation is off. {error}")
            return None
        return loop

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
        backend_args: dict | None = None,
    ) -> None:
        """Write MMEngine's checkpoint layout atomically, and only then delete old checkpoints."""
        position = {"epoch": self.epoch + by_epoch, "iter": self.iter + (not by_epoch)}
        dataset_meta = self.train_dataloader.dataset.metainfo
        checkpoint = {
            "meta": {**position, "seed": self.seed, "dataset_meta": dataset_meta, **(meta or {})},
            "state_dict": get_model(self).state_dict(),
            "message_hub": self.message_hub.state_dict(),
        }
        if save_optimizer:
            checkpoint["optimizer"] = self.optim_wrapper.state_dict()
            # Gradients exist only between the steps of `accumulative_counts`.
            parameters = get_model(self).named_parameters()
            checkpoint["gradients"] = {k: x.grad for k, x in parameters if x.grad is not None}
        if save_param_scheduler:
            states = [dict(scheduler.state_dict()) for scheduler in self.param_schedulers or []]
            checkpoint["param_schedulers"] = states
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        write_checkpoint(Path(out_dir) / filename, checkpoint)
        if self.keep_checkpoints > 0:
            for path in list_run_checkpoints(self.cfg)[: -self.keep_checkpoints]:
                path.unlink()

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        if is_training := isinstance(self._train_loop, BaseLoop):
            self._check_training_settings()
        if is_training and self._resume and (paths := list_run_checkpoints(self.cfg)):
            resume_run(self, paths[-1])
        else:
            if self._load_from:
                saved = SavedModel.open(Path(self._load_from))
                load_weights_strictly(get_model(self), saved.weights, saved.path)
            if is_training:
                super().dump_config()
        self._has_loaded = True

    def _check_training_settings(self) -> None:
        hook, model = get_checkpoint_hook(self), get_model(self)
        is_configured = "checkpoint" in self.cfg.get("default_hooks", {})
        is_iter_based = isinstance(self.train_loop, IterBasedTrainLoop)
        if hook and hook.by_epoch and is_configured and is_iter_based:
            raise InputError(
                f"{type(self.train_loop).__name__} counts no epochs. Set "
                "default_hooks.checkpoint.by_epoch=False."
            )
        if hook and hook.save_best and self._val_loop is None:
            raise InputError("save_best needs val_dataloader, val_cfg and val_evaluator.")
        if hook and (hook.args or hook.backend_args or hook.file_client_args):
            key = next(iter(hook.args), "backend_args")
            raise InputError(f"default_hooks.checkpoint does not support {key}. Remove it.")
        if hasattr(model, "check_num_classes"):
            model.check_num_classes(len(self.train_dataloader.dataset.metainfo["classes"]))

    def close(self) -> None:
        """Close the log files and the visualizer's backends."""
        if hasattr(self, "visualizer"):
            self.visualizer.close()
        handlers = self.logger.handlers if hasattr(self, "logger") else []
        for handler in [item for item in handlers if isinstance(item, logging.FileHandler)]:
            self.logger.removeHandler(handler)
            handler.close()
