"""Validation only logs, and training does not depend on its data."""

import pytest

from wsod_fss.apis import evaluate, train
from wsod_fss.errors import InputError

EMA = {"custom_hooks": [{"type": "EMAHook", "momentum": 0.3}]}


@pytest.mark.parametrize(("variant", "key"), [("voting", "mAP"), ("brinet", "FB-IoU")])
def test_validation_scores_the_current_weights_and_changes_none(
    create_config, record_training, have_same_weights, tmp_path, variant, key
):
    config = create_config(variant, options={"train_cfg.val_interval": 4}, validates=True)
    metrics = record_training(config).metrics
    assert list(metrics) == [4, 6]
    expected = train(create_config(variant, "expected"))
    assert have_same_weights(tmp_path / "run/model", expected)
    config.corloc_split = None
    assert metrics[6][key] == evaluate(config, expected)[key] > 0


@pytest.mark.parametrize(
    ("path", "size"), [("ImageSets/Main/val.txt", None), ("JPEGImages/val_0005.jpg", 1500)]
)
def test_unusable_validation_data_turns_validation_off(
    create_config, dataset_copy, have_same_weights, path, size
):
    path = dataset_copy / "VOC2012" / path
    path.write_bytes(path.read_bytes()[:size]) if size else path.unlink()
    options, flags = EMA | {"train_cfg.val_interval": 2}, {"data_root": dataset_copy}
    model = train(create_config(options=options, validates=True, **flags))
    assert have_same_weights(model, train(create_config(work_name="expected", options=EMA)))
    (log,) = model.parent.glob("*/*.log")
    (warning,) = [line for line in log.read_text().splitlines() if "Validation is off" in line]
    assert path.name in warning
    options["default_hooks.checkpoint.save_best"] = "auto"
    with pytest.raises(InputError, match=path.name):
        train(create_config(work_name="best", options=options, validates=True, **flags))


def test_another_folds_validation_is_not_scored(create_config, record_training):
    options = {"val_dataloader.dataset.fold": 1}
    config = create_config("brinet", options=options, validates=True, max_iters=1)
    assert record_training(config).metrics == {}
