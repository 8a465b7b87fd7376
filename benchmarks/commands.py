#!/usr/bin/env python
"""Time whole commands, start-up included, with their peak memory and empty caches."""

import argparse
import itertools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers

from wsod_fss.evaluation.tables import format_markdown_table

TOOLS = Path(__file__).parents[1] / "tools"


def measure_command(command: list, temporary_directory: Path) -> tuple[float, int | str]:
    environment = os.environ | {"WSOD_FSS_CACHE": str(temporary_directory / "cache")}
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    # A child inherits our own peak, so a figure no higher than that says nothing.
    is_measured = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, round(usage.ru_maxrss / 1e3) if is_measured else ""


def copy_images(count: int, voc: Path, temporary_directory: Path) -> Path:
    """Copies of VOC's images, and their annotations in `<directory>_tags`."""
    images, tags = (
        temporary_directory / f"images{count}",
        temporary_directory / f"images{count}_tags",
    )
    if not images.exists():
        images.mkdir()
        tags.mkdir()
        sources = itertools.cycle(sorted((voc / "JPEGImages").glob("*.jpg")))
        for number, source in enumerate(itertools.islice(sources, count)):
            name = source.stem if not (images / source.name).exists() else f"copy{number}"
            shutil.copy(source, images / f"{name}.jpg")
            shutil.copy(voc / f"Annotations/{source.stem}.xml", tags / f"{name}.xml")
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="+", help="help, imports, or segment, detect, fit or test with :IMAGES"
    )
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    args = parser.parse_args()
    voc, cli, rows = args.data_root / "VOC2012", ["-m", "wsod_fss.cli"], []
    brinet, vgg = peers.measure_brinet(), peers.measure_vgg()
    for job in args.jobs:
        name, _, count = job.partition(":")
        with tempfile.TemporaryDirectory() as temporary:
            temporary_directory = Path(temporary)
            images, out = (
                copy_images(int(count or 1), voc, temporary_directory),
                ["--out", temporary_directory / "out"],
            )
            support = voc / "JPEGImages/2007_000243.jpg", voc / "SegmentationClass/2007_000243.png"
            model = TOOLS.parent / "wsod_fss/weights/detector"
            split = ["test_dataloader.dataset.year=2012", "test_dataloader.dataset.split=val"]
            commands = {
                "help": [*cli, "--help"],
                "imports": ["-c", "import mmengine.model, mmdet.structures, timm"],
                "segment": [*cli, "segment", images, "--support", *support, *out],
                "detect": [*cli, "detect", images, *out],
                "fit": [*cli, "fit", images, "--tags", f"{images}_tags", *out],
                "test": [
                    *(TOOLS / "test.py", "wccn_dinov2_sam_voc.py", model, "--limit", count),
                    *("--data-root", args.data_root, "--work-dir", temporary_directory / "out"),
                    *("--cfg-options", *split, "corloc_split=None"),
                ],
            }
            elapsed, memory = measure_command(commands[name], temporary_directory)
            peer = brinet if name == "segment" else vgg
            ratio = count and f"{int(count) * peer / elapsed:.2f}x"
            rows.append([name, count, f"{elapsed:.2f}", ratio, memory])
    print(format_markdown_table(["command", "images", "seconds", "speed-up", "peak MB"], rows))


if __name__ == "__main__":
    main()
