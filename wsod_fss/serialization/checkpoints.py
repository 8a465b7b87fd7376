"""Checkpoints that are written atomically, and read without executing anything."""

import io
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.serialization.migrations import migrate_weights
from wsod_fss.serialization.model_directory import parse_metadata


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write `checkpoint` in `torch.save`'s format."""
    content = io.BytesIO()
    torch.save(checkpoint, content)
    write_atomically(path, content.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint, with `meta.metadata` and the weights in the current format."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        meta = checkpoint["meta"]
        stored = meta["card"] if "card" in meta else meta["metadata"]
    except Exception as error:  # A damaged archive can fail in any way.
        raise InputError(
            f"{path} is missing, truncated or not a checkpoint of wsod_fss "
            f"({type(error).__name__}). Use an earlier checkpoint, or the run's model directory."
        ) from error
    meta["metadata"] = parse_metadata(stored, path)
    checkpoint["state_dict"] = migrate_weights(checkpoint["state_dict"], meta["metadata"])
    if "ema_state_dict" in checkpoint:
        averaged = checkpoint["ema_state_dict"]
        inner = {key[7:]: averaged.pop(key) for key in list(averaged) if key.startswith("module.")}
        averaged.update(
            {f"module.{k}": v for k, v in migrate_weights(inner, meta["metadata"]).items()}
        )
    return checkpoint


def list_checkpoints(directory: Path, template: str = "iter_{}.pth") -> list[Path]:
    """Return the files in `directory` that match `template`, oldest first."""
    pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", template)))
    matches = filter(None, (re.fullmatch(pattern, path.name) for path in directory.glob("*")))
    return [directory / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def load_weights_strictly(model: nn.Module, weights: dict[str, Tensor], origin: Path) -> None:
    """Load a state dict, or raise an error that names `origin` and the first mismatch."""
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:160]
        raise InputError(
            f"{origin} does not match this model ({cause}). Use its training config."
        ) from error


class SkipDefaultInit(TorchFunctionMode):
    """A context that leaves the weights of new linear and convolutional layers uninitialized.

    Use it only to build a model whose parameters are all loaded afterward.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.init.kaiming_uniform_ and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs)
