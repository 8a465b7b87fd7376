"""Evaluating a saved model on a config's test set."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator

from wsod_fss.apis.training import open_runner, set_classes
from wsod_fss.datasets.wrappers import describe_dataset, list_leaf_datasets
from wsod_fss.engine.feature_cache import FeatureCache
from wsod_fss.engine.hooks.visualization import VisualizationHook
from wsod_fss.engine.runner import Runner
from wsod_fss.errors import InputError
from wsod_fss.evaluation import CorLocMetric
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.text import format_truncated_list
from wsod_fss.runtime.parallel import track_progress
from wsod_fss.serialization.checkpoints import load_weights_strictly
from wsod_fss.serialization.configs import normalize_config
from wsod_fss.serialization.saved_model import SavedModel


def open_detector(model: str | Path) -> SavedModel:
    """Open a saved model, which must be a weakly supervised detector."""
    saved = SavedModel.open(Path(model))
    if saved.metadata["task"] != "detection":
        raise InputError(f"{saved.path} is not a detector. Name a WCCN, WSDDN or OICR model.")
    return saved


@contextmanager
def open_test_runner(
    config: Config, saved: SavedModel, refine: bool = False, tta: bool = False
) -> Iterator[Runner]:
    """Yield a runner without training, whose model has the saved weights."""
    config, task = copy.deepcopy(config), saved.metadata["task"]
    for key in ("backbone", "pretrained"):
        current = normalize_config(config.model.get(key), ["init_cfg"])
        if current != (stored := normalize_config(saved.metadata["model"].get(key))):
            raise InputError(
                f"{saved.path} was trained with model.{key}={stored}, but the config has "
                f"{current}. Use the config and --cfg-options that it was trained with."
            )
    if task != "mmdet":
        config.model.pretrained = saved.locate_pretrained()
    if task == "detection" and "num_classes" in config.model:
        set_classes(config, saved.metadata["classes"])
    if refine:
        if task != "segmentation":
            raise InputError("--refine has no effect on a detector. Leave it out.")
        config.model.test_cfg = {"refine": True}
    if tta:
        if "tta_model" not in config or "tta_pipeline" not in config:
            raise InputError("--tta needs tta_model and tta_pipeline in the config.")
        config.model = {**config.tta_model, "module": config.model}
        for dataset in list_leaf_datasets(config.test_dataloader.dataset):
            dataset.pipeline = config.tta_pipeline
    for key in ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "load_from"):
        config[key] = None
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    with open_runner(config) as runner:
        load_weights_strictly(
            runner.model.module if tta else runner.model, saved.weights, saved.path
        )
        yield runner


def build_test_dataloader(runner: Runner, split: str | None = None) -> Any:
    """Build the test dataloader, on another `split` if one is given."""
    config = copy.deepcopy(runner.cfg.test_dataloader)
    for dataset in list_leaf_datasets(config.dataset) if split else []:
        dataset.split = split
    return runner.build_dataloader(config)


def iterate_predictions(runner: Runner, loader: Any) -> Iterator[Any]:
    """Yield each data sample of `loader` with its prediction."""
    cache = FeatureCache(runner.model.eval(), loader.dataset)
    with cache.skip_decoding():
        for batch in track_progress(loader, "Predicting", len(loader)):
            with torch.no_grad():
                samples = runner.model.test_step(cache.add_features(batch))
            yield from samples


def _run_test_loop(runner: Runner, loader: Any, evaluator: Any) -> dict[str, Any]:
    runner._test_dataloader, runner._test_evaluator = loader, evaluator
    runner._test_loop = runner.cfg.test_cfg
    return runner.test()


def _check_test_classes(saved: SavedModel, dataset: Any) -> None:
    trained, fold = saved.metadata["classes"], saved.metadata["trained_on"].get("fold")
    if saved.metadata["task"] == "detection" and list(dataset.metainfo["classes"]) != trained:
        raise InputError(
            f"{saved.path} has other classes than {describe_dataset(dataset)}. Use its config."
        )
    for leaf in list_leaf_datasets(dataset):
        if getattr(leaf, "fold", None) is not None and (
            seen := sorted({*leaf.used_classes} & {*trained})
        ):
            is_other_fold = fold not in (None, leaf.fold)
            raise InputError(
                f"{saved.path} was trained on test classes of fold {leaf.fold} "
                f"({format_truncated_list(seen)}), so its score would not be a few-shot result. "
                + (
                    f"Test it with --fold {fold}."
                    if is_other_fold
                    else "Train a model on this fold."
                )
            )


def evaluate(
    config: Config,
    model: str | Path,
    refine: bool = False,
    tta: bool = False,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Score a model directory or checkpoint. The metrics also go to WORK/metrics.json and `out`."""
    saved = SavedModel.open(Path(model))
    with open_test_runner(config, saved, refine, tta) as runner:
        loader = build_test_dataloader(runner)
        _check_test_classes(saved, loader.dataset)
        runner.register_hook(hook := VisualizationHook(bool(show_dir), test_out_dir=str(show_dir)))
        metrics = _run_test_loop(runner, loader, config.test_evaluator)
        if config.get("corloc_split"):
            hook.draw, corloc_loader = False, build_test_dataloader(runner, config.corloc_split)
            metrics = metrics | _run_test_loop(runner, corloc_loader, Evaluator([CorLocMetric()]))
    metrics["data"] = describe_dataset(loader.dataset)
    if is_main_process():
        for path in filter(None, [Path(config.work_dir) / "metrics.json", out]):
            write_atomically(Path(path), json.dumps(metrics, indent=1) + "\n")
    return metrics
