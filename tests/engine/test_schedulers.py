"""The learning rate that each step receives."""

import math

import pytest

from wsod_fss.apis import load_config
from wsod_fss.engine.schedulers import stretch_schedule

SGD = {"optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 5e-3}}


def test_the_papers_schedule_stretches():
    schedule = load_config("brinet_pascal.py").param_scheduler
    assert stretch_schedule(schedule, max_iters=80, epoch_length=7)[0]["milestones"] == [30]


@pytest.mark.parametrize(
    ("max_iters", "expected_factors"),
    [(6, [0.5, 1, 1, 1, 0.1, 0.1]), (12, [0.5, 4 / 6, 5 / 6] + [1] * 5 + [0.1] * 4)],
)
def test_epoch_and_iteration_units_mix(create_config, record_training, max_iters, expected_factors):
    schedule = [  # An epoch is 2 iterations.
        {"type": "LinearLR", "start_factor": 0.5, "by_epoch": False, "end": 2},
        {"type": "MultiStepLR", "milestones": [2], "end": 3},
    ]
    options = {"param_scheduler": schedule, "auto_scale_lr.enable": False}
    config = create_config(options=options, max_iters=max_iters)
    expected = [5e-3 * factor for factor in expected_factors]
    assert record_training(config).learning_rates == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected_scale"),
    [
        (SGD, 2),
        (SGD | {"optim_wrapper.accumulative_counts": 3}, 6),
        ({}, math.sqrt(2)),
        ({"optim_wrapper.accumulative_counts": 2}, 2),
        ({"auto_scale_lr.enable": False, "optim_wrapper.accumulative_counts": 2}, 1),
        (SGD | {"optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 0.1}, 0.2),
    ],
)
def test_the_rate_follows_the_effective_batch_size(
    create_config, record_training, options, expected_scale
):
    config = create_config(options=options, max_iters=1, batch_size=16)
    assert record_training(config).learning_rates == pytest.approx([5e-3 * expected_scale])
