"""Reading a runner's model, checkpoints and settings. These work on MMEngine's own runner too."""

from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.model import is_model_wrapper

from wsod_fss import __version__
from wsod_fss.datasets.wrappers import describe_dataset, list_leaf_datasets
from wsod_fss.errors import InputError
from wsod_fss.fileio.weights import pin_weights
from wsod_fss.serialization.checkpoints import list_checkpoints
from wsod_fss.serialization.configs import convert_to_json, normalize_config
from wsod_fss.serialization.schema import FORMAT_VERSION


def get_model(runner: Any) -> Any:
    """Return the model without its DDP wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def get_checkpoint_hook(runner: Any) -> Any:
    """Return the runner's `CheckpointHook`, or None."""
    return next((hook for hook in runner.hooks if isinstance(hook, CheckpointHook)), None)


def get_batch_size(runner: Any) -> int:
    """Return the training batch size, summed over ranks."""
    return runner.train_dataloader.batch_sampler.batch_size * runner.world_size


def list_run_checkpoints(config: Any) -> list[Path]:
    """Return the periodic checkpoints of the run that `config` describes, oldest first."""
    hook = config.get("default_hooks", {}).get("checkpoint") or {}
    directory = Path(config.work_dir).absolute()
    if hook.get("out_dir") and str(hook["out_dir"]) != str(directory):
        directory = Path(hook["out_dir"]) / directory.name
    default = "epoch_{}.pth" if hook.get("by_epoch", True) else "iter_{}.pth"
    return list_checkpoints(directory, hook.get("filename_tmpl") or default)


def create_divergence_error(runner: Any, quantity: str) -> InputError:
    """Return the error for a non-finite loss or weight."""
    paths = list_run_checkpoints(runner.cfg)
    return InputError(
        f"Training stopped at iteration {runner.iter + 1}: {quantity} is not finite. Lower "
        "optim_wrapper.optimizer.lr, or use --precision fp32. "
        + (f"The last valid checkpoint is {paths[-1]}." if paths else "No checkpoint was due yet.")
    )


def create_metadata(runner: Any) -> dict[str, Any]:
    """Return the content of `model.json`, which checkpoints hold too."""
    config, dataset, model = runner.cfg, runner.train_dataloader.dataset, get_model(runner)
    leaves = list_leaf_datasets(dataset)
    used = [name for leaf in leaves for name in getattr(leaf, "used_classes", [])]
    classes = used if len(leaves) == 1 else dict.fromkeys(used)
    testing = list_leaf_datasets(
        (config.get("test_dataloader") or config.train_dataloader).dataset
    )[0]
    keys = ("pipeline", "support_pipeline", "proposals")
    metadata = {
        "format_version": FORMAT_VERSION,
        "task": getattr(model, "task", "mmdet"),
        "classes": list(classes or dataset.metainfo["classes"]),
        "model": convert_to_json(config.model, ["init_cfg", "precision"]),
        "preprocessing": convert_to_json({key: testing[key] for key in keys if key in testing}),
        "trained_on": {
            "data": describe_dataset(dataset),
            "fold": getattr(leaves[0], "fold", None),
            "pretrained": config.model.get("pretrained"),
            "iterations": runner.max_iters,
            "batch_size": get_batch_size(runner),
            "seed": runner.seed,
            "wsod_fss": __version__,
        },
    }
    if getattr(getattr(model, "backbone", None), "frozen_network", None):
        metadata["pretrained_pin"] = pin_weights(model.backbone.pretrained)
    return metadata


def collect_config_settings(config: Any) -> dict[str, Any]:
    """Return the parts of a config that determine the trained weights, given the same data."""
    keys: tuple = ("model", "optim_wrapper", "param_scheduler", "auto_scale_lr", "custom_hooks")
    settings = {key: config.get(key) or None for key in keys}
    loader = config["train_dataloader"]
    settings["train_dataloader"] = {key: loader.get(key) for key in ("dataset", "sampler")}
    settings["train_cfg"] = {
        key: value
        for key, value in config["train_cfg"].items()
        if key not in ("val_begin", "val_interval", "dynamic_intervals")
    }
    if metric := (config.get("default_hooks", {}).get("checkpoint") or {}).get("save_best"):
        keys = ("train_cfg", "val_dataloader", "val_evaluator")
        settings["save_best"] = {"metric": metric, **{key: config.get(key) for key in keys}}
    return normalize_config(settings, ["data_root", "cache_features", "precision", "generator"])


def collect_run_settings(runner: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return all that a resumed run must share with its checkpoint."""
    dataset = runner.train_dataloader.dataset
    leaves = [leaf for leaf in list_leaf_datasets(dataset) if hasattr(leaf, "compute_content_hash")]
    return collect_config_settings(runner.cfg) | {
        **{
            key: metadata["trained_on"][key] for key in ("data", "iterations", "batch_size", "seed")
        },
        "pretrained_hash": metadata.get("pretrained_pin", {}).get("hash"),
        "dataset_size": len(dataset),
        "data_hashes": [leaf.compute_content_hash() for leaf in leaves],
    }
