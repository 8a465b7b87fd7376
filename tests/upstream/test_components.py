"""Stock datasets, transforms, loops, hooks, metrics and visualizers, on both runners."""

import json
import uuid
from contextlib import contextmanager

import pytest
import torch
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.visualization import Visualizer
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wsod_fss.apis import WeakDetInferencer, evaluate, train
from wsod_fss.apis.training import open_runner
from wsod_fss.errors import InputError
from wsod_fss.serialization.saved_model import SavedModel

EPOCH_LOOP = {"type": "EpochBasedTrainLoop", "max_epochs": 2, "val_interval": 1}
ITERATION_LOOP = {"type": "IterBasedTrainLoop", "max_iters": 4, "val_interval": 2}


@contextmanager
def open_stock_runner(config):
    Visualizer._instance_dict.clear()
    config.experiment_name = uuid.uuid4().hex
    runner = Runner.from_cfg(config)
    yield runner
    runner.visualizer.close()


@pytest.fixture(params=[open_runner, open_stock_runner], ids=["ours", "stock"])
def open_any_runner(request):
    return request.param


@pytest.fixture
def create_config(load_tiny_config):
    return lambda name, **flags: load_tiny_config(
        name, **{"limit": 4, "batch_size": 2, "precision": "fp32"} | flags
    )


def test_a_detector_with_stock_parts(open_any_runner, create_config, synthetic_root, tmp_path):
    config = create_config("wccn_demo.py")
    load, _, pack = config.train_dataloader.dataset.pipeline
    resize = {"type": "mmdet.Resize", "scale": (96, 64), "keep_ratio": True}
    augmentations = [
        {"type": "mmdet.RandomFlip", "prob": 0.5},
        {"type": "mmdet.PhotoMetricDistortion"},
    ]
    dataset = {**config.train_dataloader.dataset, "pipeline": [load, resize, *augmentations, pack]}
    repeated = {"type": "RepeatDataset", "times": 2, "dataset": dataset | {"limit": 2}}
    config.train_dataloader.dataset = {"type": "ConcatDataset", "datasets": [repeated, dataset]}
    config.train_dataloader.sampler = {"type": "DefaultSampler", "shuffle": True}
    config.train_dataloader.batch_sampler = {"type": "mmdet.AspectRatioBatchSampler"}
    config.val_dataloader.dataset.pipeline = config.test_dataloader.dataset.pipeline = [
        *(load, resize, pack)
    ]
    config.train_cfg, config.val_evaluator = EPOCH_LOOP, {"type": "mmdet.VOCMetric"}
    config.custom_hooks = [{"type": "EMAHook", "momentum": 0.5}]
    config.default_hooks.checkpoint.update(by_epoch=True, interval=1)
    config.default_hooks.logger.interval = 1
    hook = {"type": "mmdet.DetVisualizationHook", "draw": True, "interval": 4}
    config.default_hooks.visualization = hook
    backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend"}]
    config.visualizer = {"type": "mmdet.DetLocalVisualizer", "vis_backends": backends}
    with open_any_runner(config) as runner:
        live_weights = runner.train().state_dict()

    (directory,) = tmp_path.glob("run/*/vis_data")
    events = EventAccumulator(str(directory)).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))
    assert [event.step for event in events.Scalars("pascal_voc/mAP")] == [4, 8]
    # Ground truth and prediction, side by side.
    assert [Image.open(path).size for path in directory.glob("vis_image/*")] == [(256, 96)] * 2
    saved = SavedModel.open(tmp_path / "run/model")
    averaged = runner.hooks[[type(x).__name__ for x in runner.hooks].index("EMAHook")].ema_model
    torch.testing.assert_close(saved.weights, dict(averaged.module.state_dict()))
    assert not saved.weights["loc_head.classifier.weight"].equal(
        live_weights["loc_head.classifier.weight"]
    )
    inferencer = WeakDetInferencer(tmp_path / "run/epoch_2.pth", device="cpu", precision="fp32")
    assert inferencer(synthetic_root / "VOC2012/JPEGImages/val_0000.jpg").tag_scores.shape == (12,)


def test_a_segmentor_with_stock_parts(open_any_runner, create_config, tmp_path):
    config = create_config("brinet_demo.py")
    load, *_, pack = config.train_dataloader.dataset.pipeline
    transforms = [
        {"type": "Resize", "scale": (72, 56)},
        {"type": "mmseg.RandomCrop", "crop_size": 48},
        {"type": "mmseg.PhotoMetricDistortion"},
    ]
    dataset = {**config.train_dataloader.dataset, "pipeline": [load, *transforms, pack]}
    config.train_dataloader.dataset = {"type": "RepeatDataset", "times": 2, "dataset": dataset}
    config.train_dataloader.sampler = {"type": "InfiniteSampler"}
    config.train_cfg, config.val_dataloader.dataset.limit = ITERATION_LOOP, 1
    hook = {"type": "mmseg.SegVisualizationHook", "draw": True, "interval": 1}
    config.default_hooks.visualization = hook
    with open_any_runner(config) as runner:
        runner.train()
    (directory,) = tmp_path.glob("run/*/vis_data")
    rows = map(json.loads, (directory / "scalars.json").open())
    scores = {row["step"]: row["FB-IoU"] for row in rows if "FB-IoU" in row}
    assert list(scores) == [2, 4] and len(list(directory.glob("vis_image/*"))) == 2
    config.test_dataloader.dataset.limit = 1
    assert evaluate(config, tmp_path / "run/model")["FB-IoU"] == pytest.approx(scores[4], abs=0.05)


def test_an_epoch_based_run_resumes_at_an_epoch(create_config, interrupt_call):
    config = create_config("wccn_demo.py", resume=True)
    config.train_cfg = EPOCH_LOOP
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    config.default_hooks.checkpoint.update(by_epoch=True, interval=1)
    epochs = interrupt_call(EpochBasedTrainLoop, "run_epoch", 2)
    with pytest.raises(KeyboardInterrupt):
        train(config)
    resumed = SavedModel.open(train(config))
    assert len(epochs) == 2 + 1
    config.work_dir += "_expected"
    torch.testing.assert_close(resumed.weights, SavedModel.open(train(config)).weights)


def test_max_iters_is_refused_for_an_epoch_based_loop(create_config):
    with pytest.raises(InputError, match="Set max_epochs"):
        create_config("wccn_demo.py", options={"train_cfg": {"_delete_": True, **EPOCH_LOOP}})
