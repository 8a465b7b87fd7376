#!/usr/bin/env python
"""Check on real images that the papers' models learn, and that their full configs are stable.

`overfit` trains each short config on 20 images or episodes, and scores it on them. `stability`
runs each full config's initialization, optimizer and schedule on smaller images and batches.
"""

import argparse
import tempfile
from collections import defaultdict
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.hooks import Hook

from wsod_fss.apis import load_config
from wsod_fss.apis.training import open_runner
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.serialization.configs import iterate_dicts

CONFIGS = {
    "overfit": [
        *(f"{name}_pascal_short.py" for name in ("brinet", "canet", "pgnet")),
        *(f"{name}_voc_short.py" for name in ("wccn_3stage", "wsddn", "oicr")),
    ],
    "stability": ["brinet_pascal.py", "wccn_3stage_voc.py"],
}
ITERATIONS = {"overfit": 100, "stability": 300}


class LossRecorder(Hook):
    """Records each loss of each step."""

    def __init__(self) -> None:
        self.losses: dict[str, list[float]] = defaultdict(list)

    def after_train_iter(self, runner: Any, outputs: dict, **unused: Any) -> None:
        for name in outputs.keys() - {"loss"}:
            self.losses[name].append(float(outputs[name].detach()))


def configure_overfitting(config: Config) -> None:
    """Validate on the 20 training samples."""
    dataset = config.train_dataloader.dataset
    dataset.limit, config.train_dataloader.batch_size = 20, 4
    if "source" in dataset:
        dataset.update(fold=None, absent_share=0)
    else:
        config.val_evaluator = [{"type": "TagMetric"}, {"type": "CorLocMetric"}]
    config.val_dataloader.dataset = {**dataset, "test_mode": True}


def configure_stability(config: Config, size: int) -> None:
    """Scale the images to about `size` px, and keep the unscaled learning rate."""
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    loader, config.auto_scale_lr.enable = config.train_dataloader, False
    loader.update(batch_size=2, num_workers=0)
    for node in iterate_dicts(loader.dataset.pipeline):
        node.update({key: size for key in node.keys() & {"size", "crop_size"}})
    if "proposals" in loader.dataset:
        loader.dataset.proposals = {"type": "SelectiveSearch", "mode": "single", "size": 224}


def run_check(name: str, args: argparse.Namespace) -> list[str]:
    """Return one table row: each loss's mean in the first and last tenth, and the metrics."""
    with tempfile.TemporaryDirectory() as directory:
        flags = {"data_root": args.data_root, "work_dir": directory}
        max_iters = args.max_iters or ITERATIONS[args.check]
        config = load_config(name, max_iters=max_iters, options={"log_level": "ERROR"}, **flags)
        config.default_hooks.checkpoint.update(interval=-1, save_last=False)
        if args.check == "overfit":
            configure_overfitting(config)
        else:
            configure_stability(config, args.size)
        with open_runner(config) as runner:
            runner.register_hook(recorder := LossRecorder())
            runner.train()
            metrics = runner.val() if args.check == "overfit" else {}
    changes = []
    for loss, values in sorted(recorder.losses.items()):
        count = max(len(values) // 10, 1)
        changes.append(f"{loss} {np.mean(values[:count]):.3f} to {np.mean(values[-count:]):.3f}")
    keys = [key for key in ("mIoU", "classification_mAP", "CorLoc") if key in metrics]
    return [name, ", ".join(changes), ", ".join(f"{key} {metrics[key]:.1f}" for key in keys)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=list(CONFIGS))
    parser.add_argument("configs", nargs="*")
    parser.add_argument("--data-root", default="data/VOCdevkit")
    parser.add_argument("--max-iters", type=int)
    parser.add_argument("--size", type=int, default=176, help="stability: the image size in px")
    args = parser.parse_args()
    rows = [run_check(name, args) for name in args.configs or CONFIGS[args.check]]
    print(format_markdown_table(["config", "losses", "on the training samples"], rows))
