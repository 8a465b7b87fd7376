"""Fitting the learning rate and its schedule to a run's batch size and length."""

import math
from collections.abc import Sequence

import torch

_ADAPTIVE_OPTIMIZERS = ("Adam", "RMSprop")


def compute_lr_scale(optimizer: torch.optim.Optimizer, batch_ratio: float) -> float:
    """Scale linearly for SGD, and by the square root for Adam and its relatives."""
    is_adaptive = any(name in type(optimizer).__name__ for name in _ADAPTIVE_OPTIMIZERS)
    return math.sqrt(batch_ratio) if is_adaptive else batch_ratio


def _scale_scheduler(config: dict, scale: float) -> dict:
    scaled = {**config, "by_epoch": False}
    scaled.pop("convert_to_iter_based", None)
    for key in scaled.keys() & {"begin", "end"}:
        scaled[key] = round(scaled[key] * scale)
    for key in scaled.keys() & {"T_max", "step_size", "total_steps"}:
        scaled[key] = scaled[key] and max(round(scaled[key] * scale), 1)
    if "milestones" in scaled:
        scaled["milestones"] = [max(round(step * scale), 1) for step in scaled["milestones"]]
    if "periods" in scaled:
        scaled["periods"] = [math.ceil(period * scale) for period in scaled["periods"]]
    if "Exponential" in str(scaled["type"]):
        scaled["gamma"] **= 1 / scale
    return scaled


def stretch_schedule(configs: Sequence[dict], max_iters: int, epoch_length: int) -> list[dict]:
    """Convert schedulers to iterations and, if each has an `end`, put the last on `max_iters`.

    As in MMEngine, a scheduler counts in epochs unless it sets `by_epoch=False`.
    """
    units = [epoch_length if config.get("by_epoch", True) else 1 for config in configs]
    scale = 1.0
    if configs and all("end" in config for config in configs):
        scale = max_iters / max(c["end"] * unit for c, unit in zip(configs, units, strict=True))
    scaled = [
        {"end": max_iters, **config}  # It steps once for each validation.
        if "ReduceOnPlateau" in str(config["type"])
        else _scale_scheduler(config, scale * unit)
        for config, unit in zip(configs, units, strict=True)
    ]
    # A very short run has no room for a warm-up.
    return [config for config in scaled if config.get("end", math.inf) - config.get("begin", 0) > 1]
