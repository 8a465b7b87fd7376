"""A setting that would have no effect is refused by name."""

import pytest

from wsod_fss.apis import load_config, train
from wsod_fss.apis.config import CONFIGS
from wsod_fss.errors import InputError

PSEUDO_LABELS = {"type": "PseudoLabelHook", "refiner": {"type": "CAMPseudoLabelRefiner"}}
PACK = {"type": "PackTagInputs"}
NORMALIZE = {"type": "Normalize", "mean": [128] * 3, "std": [64] * 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"fold": 1}, "--fold has no effect"),
        ({"precision": "fp16"}, "needs a CUDA device"),
        ({"device": "abacus"}, "--device abacus"),
        ({"launcher": "pytorch"}, "needs torchrun"),
    ],
)
def test_invalid_flags_are_refused(create_config, flags, message):
    with pytest.raises(InputError, match=message):
        train(create_config(**flags))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_root": "x"}, "Use --data-root"),
        ({"dataset.year": 2012}, "dataset.year has no effect"),
        ({"test_evaluator.0.rule": 2007}, "no effect on training"),
        ({"model.loc_head.poling": "max"}, "argument 'poling'"),
        ({"model.loc_head.type": "Absent"}, "Absent is not in"),
        ({"model.num_classes": 5}, "num_classes is 5, but the data has 12"),
        ({"model_wrapper_cfg.type": "MMDistributedDataParallel"}, "model_wrapper_cfg"),
        ({"train_cfg.max_epochs": 3}, "argument 'max_epochs'"),
        ({"train_cfg.epochs": 3}, "epochs has no effect while train_cfg.max_iters"),
        ({"train_cfg.val_interval": 3}, "val_interval has no effect"),
        ({"val_cfg": {"_delete_": True, "type": "ValLoop"}}, "val_cfg, and val_evaluator"),
        ({"train_dataloader.sampler": {"_delete_": True, "type": "DefaultSampler"}}, "Resumable"),
        (
            {"train_dataloader.dataset.pipeline": [{"type": "LoadImageFromFile"}, NORMALIZE, PACK]},
            "Remove Normalize",
        ),
        ({"optim_wrapper.paramwise_cfg.custom_keys.encoder.lr_mult": 2}, '"encoder" matches no'),
        ({"optim_wrapper.type": "AmpOptimWrapper"}, "AmpOptimizerWrapper"),
        ({"keep_checkpoints": 0}, "keep_checkpoints"),
        ({"keep_checkpoints": 1, "default_hooks.checkpoint.max_keep_ckpts": 3}, "max_keep_ckpts"),
        ({"default_hooks.checkpoint.save_best": "auto"}, "save_best needs val_dataloader"),
        ({"default_hooks.checkpoint.by_epoch": True}, "by_epoch"),
        ({"default_hooks.checkpoint.intervall": 3}, "intervall"),
        ({"default_hooks.export": None}, "default_hooks.export"),
        ({"custom_hooks": [PSEUDO_LABELS | {"start": 40}]}, "start is 40"),
        ({"custom_hooks": [PSEUDO_LABELS]}, "Copy-paste needs a frozen backbone"),
        ({"custom_hooks": [PSEUDO_LABELS], "model.freeze_backbone": True}, "VotingProposalHead"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_ineffective_options_are_refused(create_config, options, message):
    with pytest.raises(InputError, match=message):
        train(create_config(options=options))


def test_pseudo_labels_are_refused_for_a_segmentor(create_config):
    with pytest.raises(InputError, match="PseudoLabelHook needs WCCN, not BriNet"):
        train(create_config("brinet", options={"custom_hooks": [PSEUDO_LABELS]}))


def test_none_removes_a_default_hook(create_config, capsys):
    train(create_config(options={"default_hooks.progress": None}, max_iters=1))
    assert "Training" not in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.py")), ids=lambda path: path.stem)
def test_every_config_takes_the_data_root_and_validates_without_selecting(path):
    config = load_config(path, data_root="elsewhere")
    for mode in ("train", "val", "test"):
        assert str(config[f"{mode}_dataloader"]).count("elsewhere") == 1
    assert config.val_cfg.type == "ValLoop" and "save_best" not in config.default_hooks.checkpoint
