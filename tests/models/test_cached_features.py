"""A frozen backbone's cached features, as a model receives them."""

import shutil

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from wsod_fss.datasets.pipelines import build_pipeline
from wsod_fss.engine.feature_cache import FeatureCache


@pytest.fixture
def image_path(synthetic_root, tmp_path):
    return shutil.copyfile(synthetic_root / "VOC2012/JPEGImages/val_0000.jpg", tmp_path / "a.jpg")


@pytest.fixture
def load_features(build_model, image_path, tmp_path, monkeypatch):
    """Return the image's last level through the cache, and check it against the backbone's."""
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))
    model = build_model("VotingWCCN", cache_features=True)
    cache = FeatureCache(model, torch.utils.data.Dataset())

    def load(flip_probability=0.0):
        steps = [
            {"type": "LoadImageFromFile"},
            {"type": "ResizeToMultiple", "size": 32},
            {"type": "RandomFlip", "prob": flip_probability},
            {"type": "PackTagInputs"},
        ]
        packed = build_pipeline(steps)({"img_path": str(image_path), "ori_shape": (96, 128)})
        level = model.extract_feat(**model.data_preprocessor(cache.collate([packed]))).levels[-1]
        images = model.data_preprocessor.stack_images([packed["inputs"]])
        assert_close(level, model.backbone(images)[-1], rtol=0, atol=0)
        return level

    return load


def test_a_flip_or_a_changed_image_is_a_cache_miss(load_features, image_path):
    first = load_features()
    assert not torch.equal(load_features(flip_probability=1.0), first)
    Image.new("RGB", (128, 96), "red").save(image_path)
    assert not torch.equal(load_features(), first)


def test_a_truncated_cache_entry_is_rebuilt(load_features, tmp_path):
    load_features()
    (entry,) = (tmp_path / "cache").rglob("*.safetensors")
    content = entry.read_bytes()
    entry.write_bytes(content[:-100])
    load_features()
    assert entry.read_bytes() == content
