#!/usr/bin/env python
"""Score the default segmentor and `fit` across domains. docs/data.md has the protocol."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from domain_datasets import READERS, load_splits
from domain_detection import measure_detection
from domain_segmentation import measure_few_shot, measure_instance_f1, measure_mosaic

from wsod_fss.apis import FewShotSegInferencer
from wsod_fss.evaluation.tables import format_markdown_table

TASK_DATASETS = {
    "masks": ("VOCdevkit", "nwpu", "nuclei", "wbc", "kolektor"),
    "instances": ("nwpu", "hardhat", "wildlife", "nuclei"),
    "mosaic": ("nwpu",),
    "tags": ("wildlife", "nwpu", "hardhat", "neu"),
    "boxes": ("wildlife", "nwpu", "hardhat", "neu"),
}
INSTANCE_CLASSES = {
    "nwpu": ("airplane", "storage_tank"),
    "hardhat": ("helmet",),
    "wildlife": ("zebra",),
    "nuclei": ("nucleus",),
}


def measure_task(task: str, name: str, args: argparse.Namespace) -> Iterator[tuple[str, object]]:
    """Yield the description and the figures, in percent, of each row of one task and dataset."""
    splits = load_splits(name, args.data_root / name)
    if task in ("tags", "boxes"):
        aps = measure_detection(name, splits, task == "boxes", args.limit)
        yield f"mAP from {task}", np.mean(list(aps.values()))
        yield f"AP from {task}: {' / '.join(aps)}", list(aps.values())
        return
    segmentor = FewShotSegInferencer(
        args.model, backbone=args.backbone, instances=task == "instances", cache_features=True
    )
    arguments = segmentor, splits["train"], splits[args.split]
    if task == "masks":
        counts = args.draws, args.queries, args.absent_queries
        ious, empty_shares = measure_few_shot(*arguments, args.shots, *counts)
        shots = " / ".join(map(str, args.shots))
        yield f"mIoU, {shots} shots", ious
        if len(empty_shares):
            yield f"empty when absent, {shots} shots", empty_shares
    elif task == "instances":
        for class_name in INSTANCE_CLASSES[name]:
            yield f"F1 from one box, {class_name}", measure_instance_f1(*arguments, class_name)
    else:
        yield "airplane IoU, joined / one by one", measure_mosaic(*arguments, "airplane")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("datasets", nargs="+", choices=READERS, help="subdirectories of --data-root")
    add("--data-root", type=Path, default=Path("data"))
    add("--tasks", nargs="+", choices=TASK_DATASETS, default=list(TASK_DATASETS))
    add("--split", choices=["train", "test"], default="test", help="of the few-shot queries")
    add("--shots", nargs="+", type=int, default=[1, 5])
    add("--draws", type=int, default=3, help="supports per class")
    add("--queries", type=int, default=4, help="per support")
    add("--absent-queries", type=int, default=0, help="per support")
    add("--limit", type=int, help="the images of each split, for `fit`")
    add("--model", help="a segmentor's model directory")
    add("--backbone", help="of the bundled segmentor")
    args, rows = parser.parse_args(), []
    for task in args.tasks:
        for name in (name for name in args.datasets if name in TASK_DATASETS[task]):
            for title, values in measure_task(task, name, args):
                rows.append([name, title, " / ".join(f"{x:.1f}" for x in np.ravel(values))])  # type: ignore[call-overload]
                print(*rows[-1], sep=": ", flush=True)
    print(format_markdown_table(["dataset", "measure", "percent"], rows))


if __name__ == "__main__":
    main()
