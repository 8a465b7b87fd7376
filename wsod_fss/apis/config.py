"""Reading a config, and applying the tools' flags to it."""

import copy
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config

from wsod_fss.errors import InputError
from wsod_fss.serialization.configs import iterate_dicts
from wsod_fss.serialization.migrations import is_format1_config, migrate_config

# Inside the package once it is installed, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# The top-level keys that a run reads. Any other is a variable, which was already substituted.
_SHARED_KEYS = (
    *("model", "default_hooks", "custom_hooks", "env_cfg", "randomness", "log_level"),
    *("log_processor", "visualizer", "work_dir", "device", "precision", "experiment_name"),
)
_USED_KEYS = {
    "train": (
        *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
        *("val_dataloader", "val_cfg", "val_evaluator", "load_from", "resume", "keep_checkpoints"),
        *("model_wrapper_cfg", "find_unused_parameters", "sync_bn", "activation_checkpointing"),
        "efficient_conv_bn_eval",
        *(
            f"test_dataloader.dataset.{key}"
            for key in ("pipeline", "support_pipeline", "proposals")
        ),
    ),
    "test": (
        *("test_dataloader", "test_cfg", "test_evaluator", "corloc_split"),
        *("tta_model", "tta_pipeline"),
    ),
}
# These modules raise AssertionError or ValueError for an invalid setting.
_CONFIG_CHECKERS = ("mmengine.runner.", "mmengine.optim.", "mmengine.hooks.", "mmengine.dataset.")
# A key that has no effect where the other is set.
_OVERRIDDEN_KEYS = {
    "train_cfg.epochs": "train_cfg.max_iters",
    "default_hooks.checkpoint.max_keep_ckpts": "keep_checkpoints",
}


def is_key_used(mode: str, key: str) -> bool:
    """Whether the dotted config `key` affects `mode`, "train" or "test"."""
    return any(f"{key}.".startswith(f"{used}.") for used in (*_SHARED_KEYS, *_USED_KEYS[mode]))


def import_custom_modules(names: str | Sequence[str]) -> None:
    """Import modules that register custom types."""
    for name in [names] if isinstance(names, str) else names:
        try:
            import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(f"--custom-imports {name}: {error}. Give a module name.") from error


@contextmanager
def explain_config_errors(name: str | Path | None) -> Iterator[None]:
    """Convert the errors that a misspelled key or type causes, when its part is built."""
    try:
        yield
    except InputError as error:
        # A data loader's worker puts its traceback before the message.
        raise InputError(str(error).rpartition("InputError: ")[2].strip()) from error
    except (AssertionError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not (str(error) and frame.f_globals["__name__"].startswith(_CONFIG_CHECKERS)):
            raise
        cause = str(error).split(", but got")[0]
        raise InputError(f"{Path(name or 'the config').name}: {cause}") from error
    except (TypeError, KeyError) as error:
        causes = (
            r"unexpected keyword argument '\w+'|is not in the \S+ registry|required.* argument.*"
        )
        if not (match := re.search(rf".*({causes})", str(error))):
            raise
        raise InputError(
            f"{Path(name or 'the config').name}: {match[0]}. Correct it; CHANGELOG.md lists "
            "renamed types and arguments."
        ) from error


def _set_on_datasets(config: Config, key: str, value: Any) -> None:
    loaders = [config.get(f"{mode}_dataloader") for mode in ("train", "val", "test")]
    nodes = [node for node in iterate_dicts(loaders) if key in node]
    if not nodes:
        flag = key.replace("_", "-")
        raise InputError(f"--{flag} has no effect on {Path(config.filename).name}. Leave it out.")
    for node in nodes:
        node[key] = value


def _read_config(path: Path) -> Config:
    if not path.is_file() and (CONFIGS / path).is_file():
        path = CONFIGS / path
    if not path.is_file():
        raise InputError(f"{path}: no such config. The packaged ones are in {CONFIGS}.")
    try:
        config = Config.fromfile(path)
    except (SyntaxError, NameError, KeyError, ImportError, OSError, TypeError) as error:
        raise InputError(f"{path}: cannot read this config ({error}). Correct it.") from error
    if is_format1_config(config):
        config = Config(migrate_config(config.to_dict()), filename=str(path))
    # A runner serializes its config three times, and yapf takes seconds to format it.
    # `fromfile` drops its own `format_python_code` argument.
    object.__setattr__(config, "_format_python_code", False)
    return config


def load_config(
    path: str | Path,
    mode: str = "train",
    *,
    options: dict[str, Any] | None = None,
    work_dir: str | Path | None = None,
    data_root: str | Path | None = None,
    fold: int | None = None,
    shots: int | None = None,
    limit: int | None = None,
    max_iters: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    launcher: str | None = None,
    resume: bool | None = None,
) -> Config:
    """Read a config file, or a packaged config by its name, for `mode` "train" or "test".

    `options` are dotted overrides, as for `--cfg-options`. The others are the tools' flags.
    """
    config, options = _read_config(Path(path)), options or {}
    for key in options:
        if not is_key_used(mode, key):
            remedy = "Use --data-root." if key == "data_root" else "See docs/configs.md."
            raise InputError(f"--cfg-options {key} has no effect on {mode}ing. {remedy}")
    try:
        for key, value in options.items():  # One may change a part of another.
            config.merge_from_dict({key: copy.deepcopy(value)})
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"--cfg-options do not match {Path(path).name}: {error}") from error
    if "train_cfg.val_interval" in options and not config.get("val_cfg"):
        raise InputError("train_cfg.val_interval has no effect without val_cfg. Leave it out.")

    dataset_values = {"data_root": data_root and str(data_root), "fold": fold, "shots": shots}
    for key, value in (dataset_values | {"limit": limit}).items():
        if value is not None:
            _set_on_datasets(config, key, value)
    if seed is not None and mode == "test":
        _set_on_datasets(config, "seed", seed)
    loop = config.get("train_cfg") or {}
    if max_iters and (loop.get("by_epoch") or "EpochBased" in str(loop.get("type"))):
        raise InputError("--max-iters has no effect on an epoch-based loop. Set max_epochs.")
    values = {"train_cfg.max_iters": max_iters, f"{mode}_dataloader.batch_size": batch_size}
    values |= {"randomness.seed": seed}
    settings = {"device": device, "precision": precision, "launcher": launcher, "resume": resume}
    config.merge_from_dict({k: v for k, v in (values | settings).items() if v is not None})
    for key, other in _OVERRIDDEN_KEYS.items():
        if key in options and reduce(lambda node, k: node.get(k), other.split("."), config):
            raise InputError(f"{key} has no effect while {other} is set. Set {other} instead.")
    if work_dir or not config.get("work_dir"):
        name = Path(path).stem + ("" if fold is None else f"_fold{fold}")
        config.work_dir = str(work_dir or Path("work_dirs") / name)
    return config
