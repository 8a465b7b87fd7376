"""`--resume` reproduces an uninterrupted run, or refuses and changes nothing."""

import shutil

import pytest

from wsod_fss.apis import load_config, train
from wsod_fss.engine import ReproducibleLoop
from wsod_fss.errors import InputError
from wsod_fss.models import CAMPseudoLabelRefiner

EMA = {"custom_hooks": [{"type": "EMAHook", "momentum": 0.3}]}


@pytest.fixture
def interrupt_training(interrupt_call):
    """Train a config for `num_steps` steps only."""

    def interrupt(config, num_steps):
        config.default_hooks.checkpoint.interval = num_steps
        interrupt_call(ReproducibleLoop, "run_iter", num_steps + 1)
        with pytest.raises(KeyboardInterrupt):
            train(config)

    return interrupt


@pytest.mark.parametrize(
    ("variant", "options", "num_steps"),
    [
        ("brinet", {}, 4),
        ("voting", {}, 2),
        ("two_passes", {}, 3),
        ("two_passes", {}, 5),
        ("wccn", EMA, 3),
        ("wccn", {"optim_wrapper.accumulative_counts": 2}, 3),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(
    create_config, interrupt_training, have_same_weights, variant, options, num_steps
):
    expected = train(create_config(variant, "expected", options))
    interrupt_training(create_config(variant, options=options), num_steps)
    with pytest.raises(InputError, match="holds an earlier run"):
        train(create_config(variant, options=options))
    assert have_same_weights(expected, train(create_config(variant, options=options, resume=True)))


def test_changed_settings_are_named_and_the_saved_config_resumes(
    create_config, interrupt_training, dataset_copy, have_same_weights, tmp_path
):
    interrupt_training(create_config(), 2)
    saved_config = tmp_path / "run/wccn_demo.py"
    text, images = saved_config.read_text(), dataset_copy / "VOC2012/JPEGImages"
    shutil.copy(images / "val_0000.jpg", images / "train_0000.jpg")
    changes = {
        "train_dataloader.dataset.pipeline.1.size": 64,
        "train_dataloader.dataset.known_share": 0.5,
        "optim_wrapper.optimizer.lr": 0.1,
        "auto_scale_lr.enable": False,
    }
    cases = {key: {"options": {key: value}} for key, value in changes.items()}
    cases |= {"seed": {"seed": 9}, "batch_size": {"batch_size": 2}}
    for key, flags in (cases | {"data_hashes": {"data_root": dataset_copy}}).items():
        with pytest.raises(InputError, match=rf"other data or settings \(.*{key}"):
            train(create_config(resume=True, **flags))
    assert saved_config.read_text() == text
    resumed = train(
        load_config(saved_config, resume=True, options={"train_dataloader.num_workers": 1})
    )
    assert have_same_weights(resumed, train(create_config(work_name="expected")))


def test_checkpoints_in_out_dir_are_resumed(
    create_config, interrupt_training, interrupt_call, tmp_path
):
    options = {"default_hooks.checkpoint.out_dir": str(tmp_path / "checkpoints")}
    interrupt_training(create_config(options=options), 4)
    steps = interrupt_call(ReproducibleLoop, "run_iter", 0)
    train(create_config(options=options, resume=True))
    assert len(steps) == 2
    paths = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.pth"))
    assert paths == ["checkpoints/run/iter_4.pth", "checkpoints/run/iter_6.pth"]


def test_an_interrupted_pseudo_label_pass_labels_no_image_twice(create_config, interrupt_call):
    calls = interrupt_call(CAMPseudoLabelRefiner, "__call__", 5)
    with pytest.raises(KeyboardInterrupt):
        train(create_config("voting"))
    train(create_config("voting", resume=True))
    assert len(calls) == 8 + 1


def test_recomputed_pseudo_labels_get_a_new_key_and_affect_no_other_run(
    create_config, interrupt_training, have_same_weights, tmp_path
):
    expected = train(create_config("voting", "expected"))
    interrupt_training(create_config("voting"), 5)
    (directory,) = tmp_path.glob("run/pseudo_labels/*")
    shutil.rmtree(directory)
    train(create_config("voting", resume=True))
    assert not any(path.is_file() for path in directory.rglob("*"))
    assert len([path for path in directory.parent.rglob("*") if path.is_file()]) == 8
    assert any("lacks pseudo labels" in path.read_text() for path in tmp_path.glob("run/*/*.log"))
    assert have_same_weights(expected, train(create_config("voting", "later")))
