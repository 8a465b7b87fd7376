"""mmdet's and mmseg's own train.py and test.py, on MMEngine's own runner."""

import json

import pytest
import torch
from mmengine.model import BaseTTAModel
from PIL import Image
from safetensors.torch import load_file

from wsod_fss.apis import evaluate, load_config, train
from wsod_fss.engine import ReproducibleLoop
from wsod_fss.serialization.saved_model import SavedModel

FAMILIES = pytest.mark.parametrize(
    ("package", "name", "key"),
    [("mmdet", "wccn_demo.py", "mAP"), ("mmseg", "brinet_demo.py", "mIoU")],
)


def pop_test_metrics(work_dir):
    (path,) = work_dir.glob("*/*.json")
    metrics = json.loads(path.read_text())
    path.unlink()
    return metrics


@FAMILIES
def test_upstream_training_and_testing_match_ours(
    run_upstream_tool, write_config, interrupt_call, tmp_path, package, name, key
):
    merges = interrupt_call(BaseTTAModel, "test_step", 0)
    path, work_dir = write_config(name, {"corloc_split": None}), tmp_path / "run"
    options = {
        "train_cfg.max_iters": 30,
        "train_cfg.val_interval": 15,
        "train_dataloader.dataset.indices": 12,
        "val_dataloader.dataset.indices": 4,
        "default_hooks.checkpoint.save_best": "auto",
    }
    run_upstream_tool(package, "train", path, options=options)
    (scalars,) = work_dir.glob("*/vis_data/scalars.json")
    scores = {row["step"]: row[key] for row in map(json.loads, scalars.open()) if key in row}
    assert list(scores) == [15, 30]
    best = work_dir / f"best_{key}_iter_{max(scores, key=scores.get)}.pth"
    weights = load_file(work_dir / "model/model.safetensors")
    torch.testing.assert_close(weights, dict(SavedModel.open(best).weights), atol=0, rtol=0)

    options, results = {"test_dataloader.dataset.indices": 5}, []
    if package == "mmdet":  # After 30 steps, it detects only in its training images.
        options["test_dataloader.dataset.split"] = "train"
    config = load_config(path, "test", options=options)
    checkpoint, arguments = work_dir / "iter_30.pth", ["--work-dir", tmp_path / "test"]
    for flags in (["--show-dir", tmp_path / "figures"], ["--tta"]):
        run_upstream_tool(package, "test", path, checkpoint, *arguments, *flags, options=options)
        results.append(pop_test_metrics(tmp_path / "test"))
        expected = evaluate(config, checkpoint, tta="--tta" in flags)
        for metric in expected.keys() & {"mAP", "mask_mIoU", "mIoU", "FB-IoU"}:
            assert results[-1][metric] == pytest.approx(expected[metric], abs=0.01)
    figures = [
        path for path in (tmp_path / "figures").rglob("*") if path.suffix in (".jpg", ".png")
    ]
    assert len(figures) == 5 and all(
        Image.open(x).width > 2 * Image.open(x).height for x in figures
    )
    assert results[0][key] > 0 and len(merges) == 2 * 2  # Two batches, in each of the two tools.


@FAMILIES
def test_an_upstream_run_resumes_to_the_weights_of_our_runner(
    run_upstream_tool, write_config, interrupt_call, monkeypatch, tmp_path, package, name, key
):
    # Only our runner converts the model, and channels-last kernels round differently on each CPU.
    monkeypatch.setattr(torch, "channels_last", torch.contiguous_format)
    options = {"default_hooks.checkpoint.interval": 2}
    options |= dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])
    if package == "mmdet":
        hook = {"type": "PseudoLabelHook", "refiner": {"type": "CAMPseudoLabelRefiner"}}
        options |= {"model.object_threshold": 0.5, "custom_hooks": [hook | {"copy_paste_ratio": 0}]}
    path = write_config(name, options, limit=8)
    steps = interrupt_call(ReproducibleLoop, "run_iter", 5)
    with pytest.raises(KeyboardInterrupt):
        run_upstream_tool(package, "train", path)
    run_upstream_tool(package, "train", path, "--resume")
    assert len(steps) == 6 + 1
    expected = train(load_config(path, work_dir=tmp_path / "ours"))
    actual, expected = (SavedModel.open(x) for x in (tmp_path / "run/model", expected))
    assert actual.metadata["model"] == expected.metadata["model"]
    torch.testing.assert_close(actual.weights, expected.weights, atol=0, rtol=0)
