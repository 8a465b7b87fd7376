"""Both model families, trained and tested on synthetic images."""

import itertools
import os
from pathlib import Path

from wsod_fss.apis.config import load_config
from wsod_fss.apis.testing import (
    build_test_dataloader,
    evaluate,
    iterate_predictions,
    open_test_runner,
)
from wsod_fss.apis.training import train
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES, write_synthetic_dataset
from wsod_fss.jobs.output_directory import check_directory_empty
from wsod_fss.serialization.saved_model import SavedModel
from wsod_fss.visualization.figures import write_figure_page
from wsod_fss.visualization.visualizer import draw_panels, join_panels

SECTIONS = {
    "wccn_demo.py": (
        "Weakly supervised object detection (WCCN)",
        "Trained on image-level tags, without a box or a mask. "
        "On new images it scores {mAP:.1f} mAP; its CorLoc is {CorLoc:.1f}.",
    ),
    "brinet_demo.py": (
        "One-shot segmentation (BriNet)",
        "On classes whose masks it never saw in training, it scores {mIoU:.1f} mIoU.",
    ),
}
NUM_EXAMPLES = 5


def run_demo(out: str | os.PathLike) -> Path:
    """Run in a new numbered directory under `out`, and return the report's path."""
    candidates = (Path(out) / f"run{number}" for number in itertools.count(1))
    directory = next(path for path in candidates if not path.exists())
    check_directory_empty(directory)
    write_synthetic_dataset(directory / "data", train=400, val=100)
    sections = []
    for name, (heading, summary) in SECTIONS.items():
        print(heading, flush=True)
        config = load_config(
            name, data_root=directory / "data", work_dir=directory / Path(name).stem
        )
        model = train(config)
        print(text := summary.format(**evaluate(config, model)))
        config.test_dataloader.dataset.limit = NUM_EXAMPLES
        with open_test_runner(config, SavedModel.open(model)) as runner:
            samples = iterate_predictions(runner, build_test_dataloader(runner))
            rows = [draw_panels(sample, SYNTHETIC_CLASSES) for sample in samples]
        sections.append((heading, text, join_panels(rows)))
    write_figure_page(directory / "report.html", "wsod_fss on synthetic images", sections)
    return directory / "report.html"
