"""What training may read, and how it handles faults."""

import json
import logging
import multiprocessing
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import MessageHub
from PIL import Image

from wsod_fss.apis import evaluate, train
from wsod_fss.errors import InputError
from wsod_fss.models import WCCN
from wsod_fss.serialization.checkpoints import list_checkpoints, read_checkpoint


@pytest.mark.parametrize("variant", ["wccn", "voting"])
def test_invalid_boxes_and_missing_masks_change_no_weight(
    create_config, dataset_copy, have_same_weights, variant
):
    for path in (dataset_copy / "VOC2012/Annotations").iterdir():
        path.write_text(re.sub(r"(min|max)>\d+<", r"\1>invalid<", path.read_text()))
    shutil.rmtree(dataset_copy / "VOC2012/SegmentationClass")
    expected = train(create_config(variant, "expected"))
    actual = train(create_config(variant, data_root=dataset_copy, validates=True))
    assert have_same_weights(expected, actual)
    assert not have_same_weights(expected, train(create_config(variant, "other", seed=1)))


def test_held_out_masks_and_workers_change_no_weight(
    create_config, dataset_copy, have_same_weights
):
    for path in (dataset_copy / "VOC2012/SegmentationClass").iterdir():
        labels = np.array(Image.open(path))
        Image.fromarray(labels * (labels > 3)).save(path)
    expected = train(create_config("brinet", "expected", max_iters=3))
    options = {"train_dataloader.num_workers": 2}
    actual = train(create_config("brinet", options=options, data_root=dataset_copy, max_iters=3))
    assert have_same_weights(expected, actual)


def test_a_non_finite_loss_stops_and_keeps_the_last_valid_checkpoint(
    create_config, monkeypatch, tmp_path
):
    compute_losses = WCCN.loss

    def compute_diverging_losses(self, *batch):
        losses, step = (
            compute_losses(self, *batch),
            MessageHub.get_current_instance().get_info("iter"),
        )
        return losses | {"loss_loc": losses["loss_loc"] * (torch.nan if step >= 3 else 1)}

    monkeypatch.setattr(WCCN, "loss", compute_diverging_losses)
    with pytest.raises(InputError, match=r"iteration 4: loss_loc is not finite.*iter_3\.pth"):
        train(create_config(interval=1))
    weights = read_checkpoint(list_checkpoints(tmp_path / "run")[-1])["state_dict"]
    assert all(weight.isfinite().all() for weight in weights.values())
    assert not (tmp_path / "run/model").exists()


def test_a_full_disk_is_named_and_loses_no_checkpoint(create_config, monkeypatch, tmp_path):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        if (tmp_path / "run/iter_2.pth").exists():
            write_bytes(path, content[:99])
            raise OSError(28, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(InputError, match=r"iter_3\.pth: cannot write \(No space"):
        train(create_config(interval=1))
    assert sorted(path.name for path in tmp_path.glob("run/*.pth")) == ["iter_1.pth", "iter_2.pth"]


@pytest.mark.parametrize(
    ("variant", "damaged_path", "content"),
    [
        ("wccn", "VOC2012", None),
        ("wccn", "VOC2012/ImageSets/Main/train.txt", None),
        ("wccn", "VOC2012/JPEGImages/train_0040.jpg", None),
        ("wccn", "VOC2012/Annotations/train_0040.xml", "<annotation><object>"),
        ("brinet", "VOC2012/SegmentationClass/train_0040.png", None),
    ],
)
def test_invalid_data_is_named_before_training(
    create_config, dataset_copy, tmp_path, variant, damaged_path, content
):
    (dataset_copy / damaged_path).rename(tmp_path / "moved")
    if content:
        (dataset_copy / damaged_path).write_text(content)
    with pytest.raises(InputError, match=Path(damaged_path).name):
        train(create_config(variant, data_root=dataset_copy, limit=None, interval=1))
    assert not list_checkpoints(tmp_path / "run")


def test_a_workers_error_is_one_line(create_config, dataset_copy):
    image = dataset_copy / "VOC2012/JPEGImages/train_0000.jpg"
    image.write_bytes(image.read_bytes()[:1500])
    with pytest.raises(InputError, match=rf"^{image}: [^\n]*$"):
        train(create_config(options={"train_dataloader.num_workers": 1}, data_root=dataset_copy))


@pytest.mark.parametrize(("variant", "scope"), [("brinet", "mmdet"), ("wccn", "mmseg")])
def test_a_config_selects_an_openmmlab_backbone(create_config, variant, scope):
    backbone = {"type": f"{scope}.ResNet", "depth": 18, "out_indices": (0, 1, 2)}
    backbone |= {"stem_channels": 8, "base_channels": 8}
    config = create_config(variant, options={"model.backbone": backbone}, max_iters=2, limit=2)
    config.corloc_split = None
    model = train(config)
    assert json.loads((model / "model.json").read_text())["model"]["backbone"]["depth"] == 18
    metrics = evaluate(config, model, tta=True)
    mean = metrics["mAP" if variant == "wccn" else "mIoU"]
    assert mean == pytest.approx(np.mean(list(metrics["per_class"].values())))


@pytest.mark.parametrize("variant", ["brinet", "voting"])
def test_bf16_trains_fp32_weights_on_any_cpu(create_config, read_weights, variant):
    flags = {"max_iters": 2, "limit": 2, "batch_size": 2, "validates": True}
    full = read_weights(train(create_config(variant, "fp32", **flags)))
    half = read_weights(train(create_config(variant, precision="bf16", **flags)))
    torch.testing.assert_close(half, full, atol=0.05, rtol=0.05)
    assert not all(half[name].equal(full[name]) for name in full)


def test_train_restores_the_process_settings_and_closes_its_files(create_config, monkeypatch):
    def list_open_logs():
        handlers = (reference() for reference in logging._handlerList)
        return {x.baseFilename for x in handlers if isinstance(x, logging.FileHandler) and x.stream}

    monkeypatch.setattr("ctypes.CDLL.__getattr__", lambda _, name: pytest.fail(f"called {name}"))
    start_method, open_logs = multiprocessing.get_start_method(True), list_open_logs()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        train(create_config(max_iters=1))
        with pytest.raises(InputError, match="Absent"):
            train(create_config(work_name="invalid", options={"model.type": "Absent"}))
        assert multiprocessing.get_start_method() == "spawn"
    finally:
        multiprocessing.set_start_method(start_method, force=True)
    assert list_open_logs() <= open_logs


def test_each_run_of_a_process_logs_to_its_own_directory(create_config):
    for max_iters in (1, 2):
        options = {"default_hooks.logger.interval": max_iters}
        model = train(create_config("wccn", f"run{max_iters}", options, max_iters=max_iters))
        (scalars,) = model.parent.glob("*/vis_data/scalars.json")
        assert [json.loads(line)["step"] for line in scalars.open()] == [max_iters]
