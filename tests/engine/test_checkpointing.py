"""Which checkpoints a run keeps, and which weights reach WORK/model."""

import pytest
import torch

from wsod_fss.apis import train
from wsod_fss.errors import InputError
from wsod_fss.evaluation import VocBoxMetric
from wsod_fss.serialization.checkpoints import list_checkpoints, read_checkpoint


def read_step_weights(model, step):
    return read_checkpoint(model.parent / f"iter_{step}.pth")["state_dict"]


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({}, [3, 4]),
        ({"default_hooks.checkpoint.max_keep_ckpts": 3}, [2, 3, 4]),
        ({"default_hooks.checkpoint.max_keep_ckpts": -1}, [1, 2, 3, 4]),
        ({"keep_checkpoints": 1}, [4]),
        ({"keep_checkpoints": -1}, [1, 2, 3, 4]),
        ({"default_hooks.checkpoint": None}, []),
    ],
)
def test_checkpoint_retention(create_config, options, expected_steps):
    model = train(create_config(options=options, max_iters=4, batch_size=1, interval=1))
    names = [path.name for path in list_checkpoints(model.parent)]
    assert names == [f"iter_{step}.pth" for step in expected_steps]


def test_a_checkpoint_without_the_optimizer_loads_but_does_not_resume(create_config, read_weights):
    options = {"default_hooks.checkpoint.save_optimizer": False}
    model = train(create_config(options=options, max_iters=2))
    assert "optimizer" not in read_checkpoint(model.parent / "iter_2.pth")
    with pytest.raises(InputError, match="save_optimizer"):
        train(create_config(options=options, max_iters=2, resume=True))
    options = {"load_from": str(model.parent / "iter_2.pth"), "optim_wrapper.optimizer.lr": 0}
    loaded = train(create_config(work_name="loaded", options=options, max_iters=1, seed=5))
    torch.testing.assert_close(read_weights(loaded), read_weights(model), atol=0, rtol=0)


def test_the_model_is_the_exponential_moving_average(create_config, read_weights):
    plain = train(
        create_config(work_name="plain", options={"keep_checkpoints": -1}, max_iters=3, interval=1)
    )
    expected = read_step_weights(plain, 1)
    for step in (2, 3):
        weights = read_step_weights(plain, step)
        expected = {name: value.lerp(weights[name], 0.25) for name, value in expected.items()}
    options = {"custom_hooks": [{"type": "EMAHook", "momentum": 0.25}]}
    averaged = train(create_config(options=options, max_iters=3, validates=True))
    torch.testing.assert_close(read_weights(averaged), dict(expected))


@pytest.mark.parametrize(("save_best", "expected_step"), [("auto", 2), ("mAP", 2), (None, 3)])
def test_the_model_is_the_best_checkpoint_only_with_save_best(
    create_config, read_weights, monkeypatch, save_best, expected_step
):
    scores = iter([10.0, 30.0, 20.0])
    monkeypatch.setattr(VocBoxMetric, "compute_metrics", lambda *_: {"mAP": next(scores)})
    options = {"default_hooks.checkpoint.save_best": save_best, "train_cfg.val_interval": 1}
    model = train(create_config(options=options, max_iters=3, limit=4, interval=1, validates=True))
    expected = dict(read_step_weights(model, expected_step))
    torch.testing.assert_close(read_weights(model), expected, atol=0, rtol=0)
