"""Opening a model directory or checkpoint, and building its model without executing it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.registry import Registry
from safetensors.torch import load_file, save
from torch import Tensor

from wsod_fss.errors import InputError
from wsod_fss.fileio.weights import locate_pinned_weights
from wsod_fss.registry import MODELS, TASK_UTILS, TRANSFORMS
from wsod_fss.serialization.checkpoints import load_weights_strictly, read_checkpoint
from wsod_fss.serialization.migrations import migrate_weights
from wsod_fss.serialization.model_directory import (
    WEIGHTS_FILENAME,
    read_model_directory,
    write_model_directory,
)

_SCOPES = ("wsod_fss", "mmdet", "mmseg", "mmengine")
# Upstream parts pass these to torch.load, or import what they name.
_LOADING_KEYS = ("checkpoint", "checkpoint_path", "custom_imports", "pretrained_cfg_overlay")


@dataclass
class SavedModel:
    """The metadata and the trained weights that are stored at `path`."""

    path: Path
    metadata: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def open(cls, path: Path) -> "SavedModel":
        """Read a checkpoint, a model directory or one of its two files."""
        if path.is_file() and path.suffix not in (".json", ".safetensors"):
            checkpoint = read_checkpoint(path)
            return cls(path, checkpoint["meta"]["metadata"], checkpoint["state_dict"])
        directory = path.parent if path.is_file() else path
        metadata = read_model_directory(directory)
        weights = migrate_weights(load_file(directory / WEIGHTS_FILENAME), metadata)
        return cls(directory, metadata, weights)

    def locate_pretrained(self) -> str | None:
        """Return the `pretrained` argument that gives the backbone that the model trained on."""
        config = self.metadata["model"]
        if not config.get("freeze_backbone", True):
            return None  # The saved weights include the backbone's.
        name, pin = config.get("pretrained"), self.metadata.get("pretrained_pin")
        return str(locate_pinned_weights(name, pin)) if name and pin else name

    def build(self, device: torch.device, precision: str, **overrides: Any) -> Any:
        """Return the model, optimized for inference. `overrides` replace its arguments."""
        check_types_registered(self.metadata["model"], MODELS, self.path)
        for name, config in self.metadata["preprocessing"].items():
            check_types_registered(
                config, TASK_UTILS if name == "proposals" else TRANSFORMS, self.path
            )
        arguments = {"pretrained": self.locate_pretrained(), "precision": precision, **overrides}
        # The weights are about to be replaced, so the caller's random state is preserved.
        with torch.random.fork_rng([]):
            try:
                model = MODELS.build(self.metadata["model"] | arguments)
            except InputError:
                raise
            except (AssertionError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"{self.path}: cannot build the model in model.json ({error}). Restore the "
                    "file, or upgrade wsod_fss."
                ) from error
        load_weights_strictly(model, self.weights, self.path)
        return model.to(device).optimize_for_inference()

    def write(self, directory: Path, **metadata: Any) -> None:
        """Write a model directory, with further `metadata`."""
        weights = {name: value.cpu().contiguous() for name, value in self.weights.items()}
        write_model_directory(directory, self.metadata | metadata, save(weights))


def check_types_registered(config: Any, registry: Registry, origin: Path, depth: int = 0) -> None:
    """MMEngine imports any dotted `type` that it does not know, so check them all first."""
    if isinstance(config, list):
        for value in config:
            check_types_registered(value, registry, origin, depth + 1)
    if not isinstance(config, dict):
        return
    # The scope first, as looking a type up imports it.
    for key, value in sorted(config.items(), key=lambda item: item[0] != "_scope_"):
        # Our own models' `pretrained` goes to safetensors; a nested part's may not.
        loads_file = (
            key in _LOADING_KEYS or key == "init_cfg" or (key == "pretrained" and depth > 0)
        )
        if (loads_file and value) or (key == "_scope_" and value not in _SCOPES):
            raise InputError(f'{origin}: a saved model may not set "{key}". Remove it.')
        if key == "type" and not _is_registered(value, registry, config.get("_scope_")):
            raise InputError(
                f'{origin}: "{value}" is not a registered type. If it is your own, import its '
                "module first, or pass --custom-imports."
            )
        check_types_registered(
            value, TASK_UTILS if key == "generator" else registry, origin, depth + 1
        )


def _is_registered(name: Any, registry: Registry, scope: str | None) -> bool:
    prefix, _, bare = str(name).rpartition(".")
    if (prefix and prefix not in _SCOPES) or not bare.isidentifier():
        return False
    scope = prefix or scope
    if scope in (None, "wsod_fss", "mmengine"):
        registry.import_from_location()
        is_found = bare in registry.module_dict or bare in registry.parent.module_dict
        return is_found or bare == "RoIAlign"  # mmdet finds RoI layers in mmcv.ops, by name.
    registry.get(f"{scope}.{bare}")  # Imports that scope's registry.
    return bare in registry.parent.children[scope].module_dict
