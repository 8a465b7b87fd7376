"""`train` and `test`, and turning the tools' flags into a config."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.dist import is_main_process

from wsod_fss import apis
from wsod_fss.apis.config import import_custom_modules, load_config
from wsod_fss.errors import InputError
from wsod_fss.evaluation.tables import format_metrics_table
from wsod_fss.runtime.device import choose_device
from wsod_fss.serialization.checkpoints import list_checkpoints
from wsod_fss.serialization.saved_model import SavedModel

_FLAGS = (
    *("data_root", "work_dir", "fold", "shots", "limit", "seed", "batch_size", "max_iters"),
    *("device", "precision", "launcher", "resume"),
)


def get_config_flags(args: Namespace) -> dict[str, Any]:
    """Import `--custom-imports`, and return the keywords of `load_config` that the flags set."""
    import_custom_modules(args.custom_imports)
    flags = {name: getattr(args, name, None) for name in _FLAGS}
    if getattr(args, "amp", False):
        if args.precision == "fp32":
            raise InputError("--amp contradicts --precision fp32. Leave one out.")
        if args.precision in (None, "auto"):
            flags["precision"] = "auto" if choose_device(args.device).type == "cuda" else "bf16"
    for text in args.cfg_options:
        if "=" not in text:
            raise InputError(f'--cfg-options takes KEY=VALUE, not "{text}".')
    parsed = Namespace()
    DictAction([], "options")(None, parsed, args.cfg_options)
    return flags | vars(parsed)


def load_config_for_model(args: Namespace, mode: str = "test") -> Config:
    """Load `args.config`. The fold and the work directory default to those of `args.model`."""
    flags, saved = get_config_flags(args), SavedModel.open(Path(args.model))
    templates = ("iter_{}.pth", "epoch_{}.pth")
    if flags["work_dir"] is None and any(list_checkpoints(saved.path.parent, t) for t in templates):
        flags["work_dir"] = saved.path.parent
    config = load_config(args.config, mode, **flags)
    dataset, fold = config.test_dataloader.dataset, saved.metadata["trained_on"].get("fold")
    is_given = args.fold is not None or "test_dataloader.dataset.fold" in flags["options"]
    if not is_given and None not in (fold, dataset.get("fold")):
        dataset.fold = fold
    return config


def run_train(args: Namespace) -> None:
    """Run `wsod-fss train`."""
    apis.train(load_config(args.config, **get_config_flags(args)))


def run_test(args: Namespace) -> None:
    """Run `wsod-fss test`."""
    options = {name: getattr(args, name) for name in ("refine", "tta", "out", "show_dir")}
    metrics = apis.evaluate(load_config_for_model(args), args.model, **options)
    if is_main_process():
        print(format_metrics_table(metrics))
