"""The feature cache changes the speed, and nothing else."""

import shutil

import pytest
import torch

from wsod_fss.apis import evaluate, train
from wsod_fss.datasets.transforms import loading
from wsod_fss.errors import InputError
from wsod_fss.models.backbones.wrapper import FrozenNetwork

CACHED = {"model.cache_features": True}
# Adam would amplify the rounding differences between a batch and a single image.
SGD = {"optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.01}}


@pytest.fixture
def create_frozen_config(create_config, frozen_backbone_options, monkeypatch, tmp_path):
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))

    def create(variant, work_name, options, **flags):
        config = create_config(variant, work_name, frozen_backbone_options | SGD | options, **flags)
        if variant == "brinet":
            del config.train_dataloader.dataset.pipeline[3]  # A hue rotation is not cacheable.
        config.corloc_split = None
        return config

    return create


@pytest.mark.parametrize(("variant", "key"), [("voting", "per_class"), ("brinet", "FB-IoU")])
def test_the_cache_changes_no_result_and_a_hit_decodes_nothing(
    create_frozen_config, read_weights, have_same_weights, monkeypatch, variant, key
):
    options = {"custom_hooks.0.copy_paste_ratio": 0} if variant == "voting" else {}
    plain = create_frozen_config(variant, "plain", options)
    cached = create_frozen_config(variant, "cached", options | CACHED)
    expected, model = train(plain), train(cached)
    torch.testing.assert_close(read_weights(model), read_weights(expected), atol=1e-4, rtol=1e-3)
    metrics = evaluate(cached, model)
    assert metrics[key] == pytest.approx(evaluate(plain, model)[key], abs=0.01)

    def fail(*arguments):
        raise RuntimeError("A cached run decoded an image or ran the backbone.")

    monkeypatch.setattr(loading, "read_reduced_image", fail)
    monkeypatch.setattr(FrozenNetwork, "get_fused_module", fail)
    workers = {f"{mode}_dataloader.num_workers": 1 for mode in ("train", "val")}
    config = create_frozen_config(variant, "warm", options | CACHED | workers, validates=True)
    assert have_same_weights(train(config), model)
    assert evaluate(config, model) == metrics


def test_a_lack_of_free_space_is_refused_before_training(
    create_frozen_config, monkeypatch, tmp_path
):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"GB are free.*model\.cache_features=False"):
        train(create_frozen_config("wccn", "run", CACHED))
    assert not list(tmp_path.glob("run/*.pth"))


def test_an_uncacheable_pipeline_runs_on_images_with_a_warning(
    create_config, frozen_backbone_options, have_same_weights
):
    expected = train(create_config("brinet", "plain", frozen_backbone_options, max_iters=2))
    model = train(create_config("brinet", options=frozen_backbone_options | CACHED, max_iters=2))
    assert have_same_weights(model, expected)
    (log,) = model.parent.glob("*/*.log")
    assert "model.cache_features is off for train_dataloader" in log.read_text()
