"""tools/compare.py reuses a result only while its settings are the same."""

import json

import numpy as np
import pytest
from PIL import Image

from wsod_fss.analysis.comparison import compute_config_hash, format_paired_difference
from wsod_fss.apis import load_config
from wsod_fss.evaluation import FewShotMetric


def test_compare_writes_tables_and_reuses_only_matching_results(run_tool, synthetic_root, tmp_path):
    def run_comparison(*flags, steps=1):
        command = [
            "compare",
            "brinet_demo.py",
            "--data-root",
            synthetic_root,
            "--work-dir",
            tmp_path,
        ]
        options = ["model.refinement.type=OnlineRefinement", f"model.refinement.steps={steps}"]
        command += ["--episodes", 3, "--max-iters", 2, "--batch-size", 2, "--refine"]
        run_tool(*command, *flags, "--cfg-options", *options)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/metrics_*.json")}

    results = run_comparison("--folds", 0, 1, "--figure")
    lines = (tmp_path / "tables.md").read_text().splitlines()
    assert "fold 0" in lines[0] and "fold 1" in lines[1]
    rows = [line.split("|")[1:-1] for line in lines]
    scores = {row[0].strip(): row[1:3] for row in rows if row and "brinet" in row[0]}
    assert list(scores) == ["brinet_demo", "brinet_demo, refined"] and len(results) == 4
    assert "±" in rows[-3][-1]  # The refined model's paired difference.
    expected = sorted(round(json.loads(path.read_text())["mIoU"], 1) for path in results)
    assert sorted(float(cell) for cells in scores.values() for cell in cells) == expected
    width, height = Image.open(tmp_path / "figure.jpg").size
    assert round(width / height * 3) == 4  # Three episodes: support, ground truth, two methods.
    assert run_comparison("--folds", 0, 1) == results
    assert len(run_comparison("--folds", 0, steps=2).keys() - results.keys()) == 2


def test_a_paired_difference_cancels_the_variation_between_episodes():
    metric = FewShotMetric(keep_resamples=True)
    metric.dataset_meta = {"classes": ["fox"]}
    intersections = np.random.default_rng(0).integers(0, 90, 20)
    better, worse = (
        metric.compute_metrics([[0, 0, 0, 0, 0, 100 - n, n] for n in counts]) | {"data": "set"}
        for counts in (intersections + 5, intersections)
    )
    assert better["mIoU_standard_error"] > 3
    assert format_paired_difference([better], [worse]) == "+5.0 ± 0.0"
    assert format_paired_difference([better | {"data": "other"}], [worse]) == ""


@pytest.mark.parametrize(
    ("options", "is_same"),
    [
        ({"auto_scale_lr.base_batch_size": 4}, False),
        ({"custom_hooks": [{"type": "EMAHook"}]}, False),
        ({"load_from": "earlier/model"}, False),
        ({"default_hooks.checkpoint.save_best": "auto"}, False),
        ({"train_dataloader.dataset.min_area": 9}, False),
        ({"train_dataloader.num_workers": 3, "train_cfg.val_interval": 5}, True),
    ],
)
def test_the_config_hash_covers_what_affects_the_weights(options, is_same):
    hashes = {compute_config_hash(load_config("brinet_demo.py", options=x)) for x in ({}, options)}
    assert (len(hashes) == 1) == is_same


def test_compare_pairs_detectors(run_tool, synthetic_root, tmp_path):
    other = tmp_path / "other.py"
    other.write_text(f"_base_ = [{load_config('wccn_demo.py').filename!r}]\n")
    flags = ["--data-root", synthetic_root, "--work-dir", tmp_path, "--max-iters", 2, "--limit", 6]
    run_tool("compare", "wccn_demo.py", other, *flags, "--figure")
    lines = (tmp_path / "tables.md").read_text().splitlines()
    header, _, first, second = ([x.strip() for x in y.split("|")[1:-1]] for y in lines if "|" in y)
    assert header[:2] == ["config", "mAP"] and first[1:-1] == second[1:-1]
    assert (header[-1], first[-1], second[-1]) == ("mAP minus first", "", "+0.0 ± 0.0")
    width, height = Image.open(tmp_path / "figure.jpg").size
    assert round(width / height * 6 * 3 / 4) == 4  # Six 4:3 images: two maps and two detectors.
