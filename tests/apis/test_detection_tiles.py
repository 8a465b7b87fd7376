import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from scipy import ndimage

from wsod_fss.apis import WeakDetInferencer
from wsod_fss.errors import InputError


def predict_white_regions(inputs, data_samples):
    """A perfect detector of white regions of at least 8 input px, truncated by a tile or not."""
    for image, sample in zip(inputs, data_samples, strict=True):
        mask = image[0].numpy() > 0
        regions = ndimage.find_objects(ndimage.label(mask)[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in regions]).view(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).amin(dim=1) >= 8]
        sample.pred_instances = InstanceData(
            bboxes=boxes / torch.tensor(sample.scale_factor * 2),
            scores=torch.full((len(boxes),), 0.9),
            labels=torch.zeros(len(boxes), dtype=torch.long),
        )
        sample.pred_tag_scores = torch.zeros(20)
        sample.pred_class_maps = {
            "location": torch.tensor(mask[None, ::7, ::7]).float().expand(20, -1, -1)
        }
    return data_samples


@pytest.fixture(scope="module")
def detector():
    inferencer = WeakDetInferencer()
    inferencer.model.predict = predict_white_regions
    return inferencer


@pytest.mark.parametrize(
    ("tile_size", "image_sizes", "is_tiled"),
    [
        (400, None, True),
        ("auto", [400, 500], True),
        ("auto", [900, 1200], False),
        ("auto", None, False),
        ("off", [400, 500], False),
    ],
)
def test_tiles_find_small_and_large_objects_once(
    detector, monkeypatch, tile_size, image_sizes, is_tiled
):
    large, small = [560, 300, 1160, 700], [[x, 100, x + 16, 116] for x in range(40, 1500, 115)]
    image = np.zeros((900, 1600, 3), np.uint8)
    for x1, y1, x2, y2 in [large, *small]:
        image[y1:y2, x1:x2] = 255
    monkeypatch.setattr(detector, "tile_size", tile_size)
    if image_sizes:
        monkeypatch.setitem(detector.metadata, "image_sizes", image_sizes)
    result = detector(image)
    expected = np.array(sorted([large, *small] if is_tiled else [large]))
    assert result.boxes.shape == expected.shape
    assert np.abs(result.boxes[result.boxes[:, 0].round(-1).argsort()] - expected).max() < 4
    assert result.stage_maps["location"][0].mean() == pytest.approx(image.mean() / 255, abs=0.02)


def test_each_class_has_its_threshold(detector, monkeypatch):
    image = np.full((56, 56, 3), 255, np.uint8)
    for threshold, count in [(0.85, 1), (0.95, 0)]:
        monkeypatch.setattr(detector, "score_thresholds", np.array([threshold] + [0] * 19))
        assert len(detector(image).boxes) == count


def test_an_invalid_tile_size_is_refused():
    with pytest.raises(InputError, match='The tile size is "3"'):
        WeakDetInferencer(tile_size=3)
