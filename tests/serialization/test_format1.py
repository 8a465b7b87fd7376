"""Data that format 1 stored. fixtures/format1.zip was written by release 0.2.1 (commit a2cb161).

It holds one tiny model of each type with its outputs, three interrupted work directories with the
weights of the same runs uninterrupted, their data, and that release's configs.
"""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from mmengine.config import Config
from PIL import Image
from torch import nn

from wsod_fss.analysis.comparison import compute_config_hash
from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, evaluate, load_config, train
from wsod_fss.errors import InputError
from wsod_fss.registry import MODELS
from wsod_fss.serialization import migrations
from wsod_fss.serialization.configs import list_differences, normalize_config
from wsod_fss.serialization.saved_model import SavedModel

EXACT = {"device": "cpu", "precision": "fp32"}
IMAGES = Path("data/VOC2012/JPEGImages")
DETECTORS = ["wccn_3stage", "wccn_2stage", "wccn_voting", "wccn_plugin", "wsddn", "oicr"]


@MODELS.register_module()
class ThreeLevelCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, images):
        first = self.stem(images)
        return [first, first.tanh(), self.conv(first.relu())]


@pytest.fixture(autouse=True)
def stored_data(project_root, tmp_path, monkeypatch):
    zipfile.ZipFile(project_root / "tests/fixtures/format1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(project_root)


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_gives_its_original_results(name):
    expected = np.load(f"models/{name}/expected.npz")
    options = {"score_thr": 0, "custom_imports": ["projects.lse_pooling.lse_head"], **EXACT}
    for prefix in ("", "fast_"):
        inferencer = WeakDetInferencer(f"models/{name}", fast=bool(prefix), **options)
        result = inferencer(IMAGES / "val_0001.jpg")
        assert result.labels[:5].tolist() == expected[f"{prefix}labels"].tolist()
        assert result.boxes[:5] == pytest.approx(expected[f"{prefix}boxes"], abs=0.02)
        assert result.scores[:5] == pytest.approx(expected[f"{prefix}scores"], rel=1e-3)
        assert result.tag_scores == pytest.approx(expected[f"{prefix}tag_scores"], abs=1e-4)


@pytest.mark.parametrize("name", ["brinet", "canet", "pgnet", "similarity"])
def test_segmentor_gives_its_original_results(name):
    expected = np.load(f"models/{name}/expected.npz")
    labels = np.array(Image.open("data/VOC2012/SegmentationClass/val_0000.png"))
    for prefix in ("", "fast_"):
        inferencer = FewShotSegInferencer(f"models/{name}", fast=bool(prefix), **EXACT)
        inferencer.set_support([(IMAGES / "val_0000.jpg", labels == labels.max())])
        result = inferencer(IMAGES / "val_0001.jpg")
        np.testing.assert_allclose(
            result.score_maps, expected[f"{prefix}score_maps"], 2e-3, 1e-7
        )  # fp16
        assert result.presence == pytest.approx(expected[f"{prefix}presence"], abs=1e-4)


def test_detector_of_the_first_release_gives_its_original_results(project_root):
    directory = project_root / "tests/fixtures/format1_first_release"
    expected = json.loads((directory / "expected.json").read_text())
    result = WeakDetInferencer(directory, **EXACT)(directory / "scene.png")
    assert [result.names[label] for label in result.labels] == expected["names"]
    assert result.boxes.ravel().tolist() == pytest.approx(expected["boxes"], abs=0.5)
    assert result.scores.tolist() == pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize(
    ("commit", "score_sum", "top_score", "top_box"),
    [
        (
            "c38d6e08b69725dae6da3fd190ea9d2a3c9d0ec3",
            152.95,
            0.5900,
            [125.16, 54.50, 395.15, 476.93],
        ),
        ("a2cb161", 873.32, 0.7376, [122.59, 55.41, 399.02, 474.43]),
    ],
    ids=["0.1.0", "0.2.1"],
)
def test_bundled_models_give_their_original_results(
    project_root, monkeypatch, commit, score_sum, top_score, top_box
):
    # The kernels of that release: other rounding changes which tokens a box's mask selects.
    monkeypatch.setattr("torch.cpu._is_avx512_supported", lambda: True)
    command = ["git", "-C", project_root, "archive", "--format=zip", f"{commit}:wsod_fss/weights"]
    if subprocess.run([*command, "-o", Path("weights.zip").absolute()]).returncode:
        pytest.skip("these models take megabytes, and this checkout lacks their git history")
    zipfile.ZipFile("weights.zip").extractall()
    portrait = get_sample_data("grace_hopper.jpg", asfileobj=False)
    query = Image.new("RGB", (2400, 1800), "gray")  # Large enough for several JPEG scales.
    query.paste(Image.open(portrait), (300, 900))
    query.save("query.jpg", quality=90)
    segmentor = FewShotSegInferencer("segmenter", **EXACT)
    segmentor.set_support([(portrait, (160, 90, 370, 340))])
    assert segmentor("query.jpg").score_maps.sum() == pytest.approx(score_sum, rel=2e-3)
    result = WeakDetInferencer("detector", score_thr=0, **EXACT)(portrait)
    assert result.scores[0] == pytest.approx(top_score, abs=1e-3)
    assert result.boxes[0].tolist() == pytest.approx(top_box, abs=0.1)


def load_stored_config(name, **flags):
    (path,) = Path("work_dirs", name).glob("*.py")
    return load_config(path, resume=True, **flags)


@pytest.mark.parametrize("name", ["before_pseudo_labels", "after_pseudo_labels", "brinet"])
def test_resumed_run_equals_the_uninterrupted_one(name):
    config = load_stored_config(name)
    model = train(config)
    expected, actual = SavedModel.open(Path("finished", name)), SavedModel.open(model)
    assert actual.metadata["format_version"] == 2
    assert actual.weights.keys() == expected.weights.keys()
    for key, weight in actual.weights.items():
        # Adam turns the rounding noise of a gradient that is zero in theory into full steps.
        if not key.endswith("project.0.bias"):
            np.testing.assert_allclose(weight, expected.weights[key], atol=2e-3, err_msg=key)


def test_changed_settings_are_refused():
    options = {"optim_wrapper.optimizer.lr": 0.1, "model.channels": 4}
    with pytest.raises(InputError, match=r"model\.channels, the data, optimizer"):
        train(load_stored_config("brinet", options=options))


def test_missing_pseudo_labels_are_not_stored_under_their_old_key():
    directory = Path("work_dirs/after_pseudo_labels")
    shutil.copytree(directory, "backup")
    train(load_stored_config(directory.name))
    (original,) = (directory / "pseudo_labels").iterdir()
    shutil.rmtree(directory), shutil.rmtree("cache/pseudo_labels")
    shutil.copytree("backup", directory)
    train(load_stored_config(directory.name))
    (recomputed,) = (directory / "pseudo_labels").iterdir()
    assert recomputed.name != original.name


def test_stored_config_evaluates_a_checkpoint_with_tta():
    config = load_stored_config("before_pseudo_labels", limit=2)
    metrics = evaluate(config, "work_dirs/before_pseudo_labels/iter_2.pth", tta=True)
    assert metrics["data"] == "VOC2012 val, 2 images"
    assert 0 <= metrics["CorLoc"] <= 100


def test_migrated_configs_equal_the_packaged_ones():
    """So the packaged configs resume format-1 runs, and compare.py reuses them."""
    for name, stored in json.loads(Path("configs.json").read_text()).items():
        packaged, migrated = load_config(name), Config(migrations.migrate_config(stored))
        if proposals := packaged.train_dataloader.dataset.get("proposals"):
            proposals.order = "area"
        if packaged.model.pop("adapter", None):  # Since format 1, the bundled head has one.
            backbone, skipped = packaged.model.backbone, packaged.model.pop("skipped_levels")
            backbone.out_indices = backbone.out_indices[skipped:]
        pair = (normalize_config([x.model, x.train_dataloader]) for x in (packaged, migrated))
        # The short recipes have changed since format 1; earlier runs use their own config.
        has_changed = name.endswith("_short.py")
        assert bool(list_differences(*pair)) == has_changed, name
        assert all(
            isinstance(step.get("scale", ()), tuple)
            for step in migrated.train_dataloader.dataset.pipeline
        )
        if has_changed:
            continue
        migrated.pop("precision")
        assert compute_config_hash(packaged) == compute_config_hash(migrated), name
        card = {"task": "mmdet" if "rcnn" in name else "detection"}
        original = normalize_config(
            {key: stored.get(key) for key in ("optim_wrapper", "param_scheduler", "custom_hooks")}
        )
        assert migrations._get_format1_settings(packaged, card) == original, name


def test_steps_after_load_pixels_still_receive_rgb():
    steps = [{"type": "ChooseView", "size": 64}, {"type": "LoadPixels"}, {"type": "Tint"}]
    migrated = migrations._migrate_pipeline(steps, "PackTagInputs")
    assert [step["type"] for step in migrated] == [
        *("LoadImageFromFile", "ResizeToMultiple", "ReverseChannels", "Tint", "ReverseChannels"),
        "PackTagInputs",
    ]
