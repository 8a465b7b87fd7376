"""Training from a config, as the tools, `fit` and the demo do."""

import copy
import multiprocessing
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from wsod_fss.apis.config import explain_config_errors
from wsod_fss.datasets.pipelines import has_type
from wsod_fss.datasets.wrappers import list_leaf_datasets
from wsod_fss.engine.run_state import list_run_checkpoints
from wsod_fss.engine.runner import Runner
from wsod_fss.errors import InputError
from wsod_fss.serialization.model_directory import METADATA_FILENAME


@contextmanager
def open_runner(config: Config) -> Iterator[Runner]:
    """Yield a runner, then close its files and restore the process settings that it changed."""
    start_method, num_threads = multiprocessing.get_start_method(True), cv2.getNumThreads()
    if "runner_type" in config:
        raise InputError("runner_type has no effect here. Remove it, or use mmdet's tools.")
    config.setdefault("experiment_name", Path(config.filename or "run").stem)
    try:
        with (
            DefaultScope.overwrite_default_scope("wsod_fss"),
            explain_config_errors(config.filename),
            closing(Runner.from_cfg(config)) as runner,
        ):
            yield runner
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        cv2.setNumThreads(num_threads)


def build_dataset(config: Config, mode: str = "test") -> Any:
    """Build the dataset of `config.<mode>_dataloader` alone."""
    if not (loader := config.get(f"{mode}_dataloader")):
        raise InputError(f"The config has no {mode}_dataloader. Add one.")
    with (
        DefaultScope.overwrite_default_scope(config.get("default_scope", "wsod_fss")),
        explain_config_errors(config.filename),
    ):
        return DATASETS.build(loader.dataset)


def set_classes(config: Config, classes: list[str]) -> None:
    """Set `model.num_classes` if None, and the class order of custom validation and test sets."""
    config.model.num_classes = config.model.get("num_classes") or len(classes)
    for loader in filter(None, [config.get("val_dataloader"), config.get("test_dataloader")]):
        for dataset in list_leaf_datasets(loader.dataset):
            if has_type(dataset, "CustomTagDataset"):
                dataset.setdefault("metainfo", {"classes": classes})


def train(config: Config) -> Path:
    """Train a config from `load_config`, and return the model directory, `WORK/model`."""
    directory = Path(config.work_dir) / "model"
    has_checkpoints = bool(list_run_checkpoints(config))
    is_resumed = has_checkpoints and config.get("resume")
    if (has_checkpoints or (directory / METADATA_FILENAME).exists()) and not is_resumed:
        advice = "Continue it with --resume, or choose" if has_checkpoints else "Choose"
        raise InputError(f"{config.work_dir} holds an earlier run. {advice} another --work-dir.")
    config = copy.deepcopy(config)
    if config.model.get("num_classes", 0) is None:
        set_classes(config, list(build_dataset(config, "train").metainfo["classes"]))
    with open_runner(config) as runner:
        runner.train()
    return directory
