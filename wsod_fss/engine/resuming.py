"""Checking that a checkpoint belongs to a run, and restoring the run from it."""

from pathlib import Path
from typing import Any

from mmengine.dist import barrier, is_main_process
from mmengine.runner import EpochBasedTrainLoop

from wsod_fss.engine.hooks.pseudo_labels import get_pseudo_label_directory
from wsod_fss.engine.run_state import collect_run_settings, create_metadata, get_model
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list
from wsod_fss.serialization import migrations
from wsod_fss.serialization.checkpoints import load_weights_strictly, read_checkpoint
from wsod_fss.serialization.configs import list_differences, normalize_config


def _list_changed_settings(runner: Any, meta: dict) -> list[str]:
    metadata = create_metadata(runner)
    settings = collect_run_settings(runner, metadata)
    if "settings" in meta:
        return list_differences(meta["settings"], settings)
    # Format 1 stored the model's config, and only a hash of the other settings.
    stored, current = (
        normalize_config({key: item[key] for key in ("model", "trained_on")}, ["wsod_fss"])
        for item in (meta["metadata"], metadata)
    )
    data = settings["dataset_size"], next(iter(settings["data_hashes"]), None)
    is_same = migrations.compute_format1_hash(runner.cfg, meta["card"], *data) == meta["recipe"]
    others = [] if is_same else ["the data, optimizer, schedule or hooks"]
    return list_differences(stored, current) + others


def resume_run(runner: Any, path: Path) -> None:
    """Restore the weights, optimizer, schedulers, hooks and loop, or raise and change nothing."""
    checkpoint, loop = read_checkpoint(path), runner.train_loop
    meta, schedulers = checkpoint["meta"], runner.param_schedulers or []
    if changed := _list_changed_settings(runner, meta):
        raise InputError(
            f"{path} was trained with other data or settings ({format_truncated_list(changed)}). "
            "Resume with the same config and flags, or choose another --work-dir."
        )
    if "optimizer" not in checkpoint or (schedulers and "param_schedulers" not in checkpoint):
        raise InputError(
            f"{path} cannot be resumed: save_optimizer or save_param_scheduler was False. "
            "Start from its weights with load_from, in another --work-dir."
        )
    if isinstance(loop, EpochBasedTrainLoop):
        loop._epoch, offset = divmod(meta["iter"], len(loop.dataloader))
        if offset:
            raise InputError(
                f"{path} is from the middle of an epoch, where EpochBasedTrainLoop cannot resume. "
                "Train with default_hooks.checkpoint.by_epoch=True."
            )
    if "card" in meta and meta.get("pseudo_labels"):
        if is_main_process():
            directory = get_pseudo_label_directory(runner.work_dir, meta["pseudo_labels"])
            migrations.copy_format1_pseudo_labels(runner.cfg, meta, directory)
        barrier()
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)  # EMAHook swaps the weights.
    load_weights_strictly(get_model(runner), checkpoint["state_dict"], path)
    runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    for name, gradient in checkpoint.get("gradients", {}).items():
        parameter = get_model(runner).get_parameter(name)
        parameter.grad = gradient.to(parameter.device)
    for scheduler, state in zip(schedulers, checkpoint.get("param_schedulers", []), strict=True):
        scheduler.load_state_dict(state)
    for key, value in checkpoint.get("message_hub", {}).get("runtime_info", {}).items():
        if key.startswith("best_"):
            runner.message_hub.update_info(key, value)
    loop._iter = meta["iter"]
    runner.logger.info(f"Resumed from {path}")
