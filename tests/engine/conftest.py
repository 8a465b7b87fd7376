import shutil

import pytest
from mmengine.hooks import Hook
from safetensors.torch import load_file, save_file

from wsod_fss.apis.training import open_runner
from wsod_fss.models import SmallCNN

CAM_PASS = {
    "type": "PseudoLabelHook",
    "refiner": {"type": "CAMPseudoLabelRefiner", "min_iou": 0.01},
}
VOTING = {
    "model.proposal_head": {"_delete_": True, "type": "VotingProposalHead", "hidden_channels": 8},
    "model.freeze_backbone": True,
    "model.object_threshold": 0.5,
    "model.mil_head.instance_weight": 0.5,
    "model.stage_start_ratios": (0, 0),
    "custom_hooks": [CAM_PASS],
}
TWO_PASSES = VOTING | {
    "custom_hooks": [
        CAM_PASS | {"start": 0.3},
        CAM_PASS | {"start": 0.6, "relative_score_threshold": 0.9},
    ],
    "param_scheduler": [
        dict(type="CosineRestartLR", periods=[5, 5], restart_weights=[1, 1], eta_min=0, end=10)
    ],
}
VARIANTS = {
    "wccn": ("wccn_demo.py", {}),
    "brinet": ("brinet_demo.py", {"model.dropout": 0.3}),
    "voting": ("wccn_demo.py", VOTING),
    "two_passes": ("wccn_demo.py", TWO_PASSES),
}


@pytest.fixture
def create_config(load_tiny_config):
    """Load one of `VARIANTS`, by default without validation. `interval` is that of checkpoints."""

    def create(
        variant="wccn", work_name="run", options=None, validates=False, interval=99, **flags
    ):
        name, defaults = VARIANTS[variant]
        defaults = defaults | {
            "default_hooks.checkpoint.interval": interval,
            "log_level": "WARNING",
        }
        if not validates:
            defaults |= dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])
        flags = {"precision": "fp32", "limit": 8, "batch_size": 4} | flags
        return load_tiny_config(name, work_name, options=defaults | (options or {}), **flags)

    return create


@pytest.fixture
def dataset_copy(synthetic_root, tmp_path):
    return shutil.copytree(synthetic_root, tmp_path / "devkit")


@pytest.fixture(scope="session")
def frozen_backbone_options(tmp_path_factory):
    path = tmp_path_factory.mktemp("pretrained") / "weights.safetensors"
    save_file(SmallCNN().state_dict(), path)
    return {"model.pretrained": str(path), "model.freeze_backbone": True}


@pytest.fixture(scope="session")
def read_weights():
    return lambda directory: load_file(directory / "model.safetensors")


class RecordingHook(Hook):
    def __init__(self):
        self.learning_rates, self.metrics = [], {}

    def before_train_iter(self, runner, **unused):
        self.learning_rates.append(runner.optim_wrapper.get_lr()["lr"][0])

    def after_val_epoch(self, runner, metrics):
        self.metrics[runner.iter] = metrics


@pytest.fixture(scope="session")
def record_training():
    """Train, and return each step's `learning_rates` and each validation's `metrics`."""

    def record(config):
        with open_runner(config) as runner:
            runner.register_hook(hook := RecordingHook())
            runner.train()
        return hook

    return record
