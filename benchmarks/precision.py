#!/usr/bin/env python
"""What bf16 and `--fast` cost the bundled models in accuracy, on VOC2012 val, uncached."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from wsod_fss.apis import evaluate, load_config
from wsod_fss.apis.inferencers.base import FAST_SCALE
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.serialization.model_directory import BUNDLED_MODELS

DATASET = "test_dataloader.dataset"
VOC2012_VAL = {f"{DATASET}.year": 2012, f"{DATASET}.split": "val", "corloc_split": None}
EPISODES = {f"{DATASET}.fold": None, f"{DATASET}.absent_share": 0}
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "segmenter": ("brinet_dinov2_pascal.py", "mIoU", EPISODES),
    "detector": ("wccn_dinov2_sam_voc.py", "mAP", VOC2012_VAL),
}


def compute_score(model: str, precision: str, fast: bool, args: argparse.Namespace) -> float:
    name, metric, options = MODELS[model]
    with tempfile.TemporaryDirectory() as work_dir:
        flags = {"data_root": args.data_root, "work_dir": work_dir, "limit": args.limit}
        config = load_config(name, "test", options=options, precision=precision, **flags)
        config.log_level, config.model.cache_features = "ERROR", False
        if fast:
            config.test_dataloader.dataset.pipeline[1].update(scale=FAST_SCALE, scale_divisor=14)
            config.model.pop("zoom", None)
        return evaluate(config, BUNDLED_MODELS[model])[metric]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--limit", type=int, default=100, help="images or episodes")
    args = parser.parse_args()
    variants = [("fp32", False), ("bf16", False), ("bf16", True)]
    rows = [
        [f"{model}, {metric}", *(compute_score(model, *variant, args) for variant in variants)]
        for model, (_, metric, _) in MODELS.items()
    ]
    print(format_markdown_table(["model", "fp32", "bf16", "bf16, --fast"], rows))
