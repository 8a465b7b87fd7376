#!/usr/bin/env python
"""Run the CUDA tests, then time the papers' configs and batched inference.

Training uses synthetic images of VOC's size, random proposals and random weights.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from PIL import Image
from timing import measure_seconds

from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, load_config
from wsod_fss.apis.training import open_runner
from wsod_fss.datasets.synthetic import write_synthetic_dataset
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.proposals import ProposalSource
from wsod_fss.registry import TASK_UTILS
from wsod_fss.runtime.device import choose_device
from wsod_fss.serialization.configs import iterate_dicts

# The samples in an epoch: VOC2007 trainval, and roughly a PASCAL-5i fold with SBD's masks.
EPOCH_SIZES = {"brinet_pascal.py": 12_000, "wccn_2stage_voc.py": 5011, "wccn_3stage_voc.py": 5011}
IMAGE_SIZE = (500, 375)


@TASK_UTILS.register_module()
class RandomProposals(ProposalSource):
    """As many boxes as Selective Search gives, without its cost."""

    def prepare(self, images: Any) -> None:
        """Nothing is precomputed."""

    def __call__(self, image: Path) -> np.ndarray:
        corners = np.sort(np.random.default_rng(0).random((2000, 2, 2), np.float32), axis=1)
        return corners.reshape(-1, 4)


class StepTimer(Hook):
    """Records the time at which each step starts and ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def _before_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.device.type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    _after_iter = _before_iter


def write_dataset(root: Path, size: tuple[int, int]) -> list[Path]:
    """Write synthetic images of `size` (width, height), and return the validation images."""
    write_synthetic_dataset(root, train=64, val=64)
    for path in [*root.rglob("*.jpg"), *root.rglob("*.png")]:
        Image.open(path).resize(size, Image.Resampling.NEAREST).save(path)
    return sorted(root.rglob("val_*.jpg"))


def measure_training(name: str, root: Path, args: argparse.Namespace) -> list[Any]:
    """Return one table row. The first third of the steps is warm-up."""
    flags = {"data_root": root, "work_dir": root / name, "device": args.device}
    config = load_config(name, max_iters=args.steps, options={"log_level": "ERROR"}, **flags)
    loader, num_samples = config.train_dataloader, config.train_cfg.epochs * EPOCH_SIZES[name]
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    config.default_hooks.checkpoint.update(interval=-1, save_last=False)
    config.model.pretrained = None
    if "source" in loader.dataset:
        loader.dataset.source.type = "SyntheticMasks"
    else:
        loader.dataset.update(type="SyntheticTagDataset", year=2012, split="train")
        loader.dataset.proposals = {"type": "RandomProposals"}
        config.model.num_classes, config.model.mil_head.roi_extractor.vgg_weights = 12, None
    if args.tiny:
        loader.update(batch_size=2, num_workers=0)
        for node in iterate_dicts([loader, config.model]):
            node.update({key: 64 for key in node.keys() & {"size", "crop_size", "channels"}})
            node.update({"hidden_channels": 16} if "vgg_weights" in node else {})
    with open_runner(config) as runner:
        is_cuda = runner.device.type == "cuda"
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        runner.register_hook(timer := StepTimer())
        runner.train()
    intervals = np.diff(timer.times[2 * (args.steps // 3) + 1 :])
    waiting, step = intervals[::2].mean(), intervals[::2].mean() + intervals[1::2].mean()
    memory = torch.cuda.max_memory_allocated() / 1e9 if is_cuda else ""
    hours = step * num_samples / loader.batch_size / 3600
    return [name, loader.batch_size, 1000 * step, memory, f"{waiting / step:.0%}", hours]


def measure_inference(paths: list[Path], args: argparse.Namespace) -> Iterator[list[Any]]:
    """Yield each batch size's images per second: file to result, and the backbone alone."""
    for batch_size in (1,) if args.tiny else (1, 4, 16, 64):
        options = {"device": args.device, "batch_size": batch_size, "fast": args.tiny}
        detector, segmentor = WeakDetInferencer(**options), FewShotSegInferencer(**options)
        segmentor.set_support([(paths[0], (16, 16, 60, 60))])
        images = paths[:1] if args.tiny else paths * 4
        batch = torch.zeros(batch_size, 3, 336, 448, device=detector.device)
        repeats = 1 if args.tiny else 2
        row: list[float] = [batch_size]
        for function, count in [
            (lambda model=detector, x=images: list(model(x)), len(images)),
            (lambda model=segmentor, x=images: list(model(x)), len(images)),
            (lambda model=detector, x=batch: model.model.backbone(x), batch_size),
        ]:
            row.append(count / measure_seconds(function, repeats, warm_up=not args.tiny))
        yield row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=60, help="training steps; at least 3")
    parser.add_argument("--tiny", action="store_true", help="check this script, on a CPU")
    parser.add_argument("--skip-tests", action="store_true")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    if device.type == "cuda":
        print(torch.cuda.get_device_name(device), f"torch {torch.__version__}", flush=True)
        if not args.skip_tests:
            tests = Path(__file__).parents[1] / "tests/engine/test_cuda.py"
            subprocess.run([sys.executable, "-m", "pytest", "-q", tests], check=True)
    with tempfile.TemporaryDirectory() as directory:
        paths = write_dataset(Path(directory), (128, 96) if args.tiny else IMAGE_SIZE)
        rows = [measure_training(name, Path(directory), args) for name in EPOCH_SIZES]
        header = ["config", "batch", "ms per step", "peak GB", "waiting for data", "hours in all"]
        print(format_markdown_table(header, rows), flush=True)
        header = ["batch", "detect, images/s", "segment, images/s", "detector's backbone, images/s"]
        print("", format_markdown_table(header, measure_inference(paths, args)), sep="\n")


if __name__ == "__main__":
    main()
