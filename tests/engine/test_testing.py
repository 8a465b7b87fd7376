"""The demo's models learn; what `evaluate` refuses, and what its result does not depend on.

These share a file because each pytest-xdist worker would otherwise train the models again.
"""

import json

import pytest

from wsod_fss.apis import demo, evaluate, load_config
from wsod_fss.errors import InputError
from wsod_fss.serialization.model_directory import BUNDLED_MODELS


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """The output of `wsod-fss demo` on shortened schedules."""
    max_iters = {"wccn_demo.py": 300, "brinet_demo.py": 80}

    def load_short_config(name, **flags):
        options = dict.fromkeys(["val_dataloader", "val_cfg", "val_evaluator"])
        flags |= {"max_iters": max_iters[name], "device": "cpu", "precision": "fp32"}
        config = load_config(name, options=options, **flags)
        config.test_dataloader.dataset.limit = 48
        config.corloc_split = config.get("corloc_split") and "val"
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "load_config", load_short_config)
        return demo.run_demo(tmp_path_factory.mktemp("demo")).parent


@pytest.fixture
def models(demo_directory):
    return {name: demo_directory / f"{name}_demo/model" for name in ("wccn", "brinet")}


# On these shortened schedules they score about 41 and 60; the full demo scores about 90 on both.
@pytest.mark.parametrize(("name", "key", "minimum"), [("wccn", "mAP", 25), ("brinet", "mIoU", 40)])
def test_the_demos_models_learn(demo_directory, name, key, minimum):
    score = json.loads((demo_directory / f"{name}_demo/metrics.json").read_text())[key]
    assert score > minimum
    report = (demo_directory / "report.html").read_text()
    assert f"{score:.1f} {key}" in report and report.count("<img") == 2


@pytest.mark.parametrize(
    ("name", "keys"), [("wccn", ["mAP", "CorLoc", "mask_mIoU"]), ("brinet", ["mIoU", "FB-IoU"])]
)
def test_the_batch_size_changes_no_metric(load_tiny_config, models, tmp_path, name, keys):
    flags = {"mode": "test", "limit": 13, "precision": "fp32"}
    single, batched = (
        evaluate(load_tiny_config(f"{name}_demo.py", batch_size=size, **flags), models[name])
        for size in (1, 5)
    )
    assert single[keys[0]] > 0
    for key in [*keys, "per_class"]:
        assert batched[key] == pytest.approx(single[key], abs=0.01)
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == batched


def test_a_model_is_not_tested_on_classes_that_it_trained_on(load_tiny_config, models):
    with pytest.raises(InputError, match="Test it with --fold 0"):
        evaluate(load_tiny_config("brinet_demo.py", mode="test", fold=2), models["brinet"])


def test_the_bundled_segmenter_gets_no_fold_score(load_tiny_config, tmp_path):
    config = load_tiny_config("brinet_dinov2_adapted_pascal.py", mode="test", fold=1)
    with pytest.raises(InputError, match=r"trained on test classes of fold 1 \(.*bus"):
        evaluate(config, BUNDLED_MODELS["segmenter"])
    assert not (tmp_path / "run/metrics.json").exists()


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"refine": True}, "--refine has no effect"),
        ({"model.backbone.channels": 16}, {}, "was trained with model.backbone"),
        ({"model.mil_head": None}, {}, "does not match this model"),
        ({"train_cfg.max_iters": 3}, {}, "no effect on testing"),
    ],
)
def test_mismatched_test_settings_are_refused(load_tiny_config, models, options, keywords, message):
    with pytest.raises(InputError, match=message):
        config = load_tiny_config("wccn_demo.py", mode="test", options=options)
        evaluate(config, models["wccn"], **keywords)
