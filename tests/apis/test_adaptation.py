"""The bundled segmentor on generated micrographs, which are unlike its training images."""

from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from mmseg.structures import SegDataSample

from wsod_fss.apis import FewShotSegInferencer
from wsod_fss.errors import InputError
from wsod_fss.models.backbones.feature_memory import FeatureMemory
from wsod_fss.models.segmentors.structures import Shot

RADIUS = 14
CENTERS = [(40, 40), (130, 50), (200, 110), (60, 150), (150, 190)]


def draw_cells(centers, size=(240, 240), seed=0, color=(150, 90, 170)):
    """Return a noisy RGB image with stained discs, and their mask."""
    mask = np.zeros(size, np.uint8)
    for center in centers:
        cv2.circle(mask, center, RADIUS, 1, -1)
    image = np.where(mask[..., None], color, (225, 205, 210)).astype(np.float32)
    image = cv2.GaussianBlur(image, (0, 0), 1) + np.random.default_rng(seed).normal(
        0, 4, (*size, 3)
    )
    return image.clip(0, 255).astype(np.uint8), mask > 0


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.fixture(scope="module")
def segmentor():
    inferencer = FewShotSegInferencer(fast=True, instances=True, cache_features=True)
    inferencer.set_support([(draw_cells(CENTERS)[0], (26, 26, 55, 55), "cell")])
    return inferencer


def test_one_box_among_several_cells_finds_and_counts_touching_ones(segmentor):
    query, expected = draw_cells([(50, 60), (77, 60), (170, 40), (120, 170), (200, 200)], seed=1)
    result = segmentor(query)
    assert compute_iou(result.mask == 1, expected) > 0.65
    assert len(result.instances) == 5
    assert segmentor.self_check["cell"] > 0.7


def test_an_image_without_cells_gets_an_empty_mask(segmentor):
    result = segmentor(draw_cells([], seed=2)[0])
    assert not result.mask.any() and result.presence[0] < 0.5


def test_a_strip_is_tiled_and_a_cell_on_a_seam_counts_once(segmentor):
    strip, expected = draw_cells([(x, 100) for x in range(50, 900, 80)], (220, 900), seed=3)
    result = segmentor(strip)
    assert result.score_maps.shape[2] > 2 * result.score_maps.shape[1]
    assert compute_iou(result.mask == 1, expected) > 0.65
    assert len(result.instances) == 11


def test_cached_features_spare_the_backbone(segmentor):
    query, calls = draw_cells([], seed=2)[0], []
    expected = segmentor(query).score_maps
    with segmentor.model.backbone.register_forward_pre_hook(lambda *_: calls.append(1)):
        assert np.array_equal(segmentor(query).score_maps, expected)
    assert not calls


def test_classes_share_the_features_of_negative_images():
    inferencer, inputs = FewShotSegInferencer(fast=True), []
    image, mask = draw_cells(CENTERS)
    is_left = np.arange(240) < 100
    support = [(image, mask & is_left, "left"), (image, mask & ~is_left, "right")]
    inferencer.model.backbone.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    inferencer.set_support(support, negative=[np.full_like(image, 200)])
    assert sum(bool(x[0, 0].std() < 1e-3) for x in inputs) == 1


def test_a_negative_image_rejects_a_similar_class(segmentor):
    support, other_color = [draw_cells(CENTERS)], (170, 95, 140)
    negative, similar = (draw_cells(CENTERS[k:], seed=k, color=other_color)[0] for k in (1, 2))
    query, expected = draw_cells(CENTERS[2:], seed=4)
    inferencer = FewShotSegInferencer(fast=True)
    inferencer.model = segmentor.model  # It holds the support's features.
    inferencer.set_support(support)
    identity = inferencer.identity["support"]
    assert inferencer(similar).mask.any()
    inferencer.set_support(support, negative=[negative])
    assert not inferencer(similar).mask.any()
    assert compute_iou(inferencer(query).mask == 1, expected) > 0.75
    assert inferencer.identity["support"] != identity
    with pytest.raises(InputError, match="51 negative images"):
        inferencer.set_support(support, negative=[negative] * 51)


@pytest.mark.parametrize(("tile_size", "aspect_ratio"), [(220, 2), (440, 1), ("off", 1)])
def test_tile_size_overrides_the_automatic_choice(segmentor, monkeypatch, tile_size, aspect_ratio):
    monkeypatch.setattr(segmentor, "tile_size", tile_size)
    height, width = segmentor(draw_cells([(50, 100)], (220, 440))[0]).score_maps.shape[1:]
    assert width / height == pytest.approx(aspect_ratio, abs=0.05)


def test_a_cached_embedding_serves_another_support(segmentor, monkeypatch):
    model, (image, mask) = segmentor.model, draw_cells(CENTERS)
    query = model.extract_feat(model.data_preprocessor.stack_images([image[:224, :224]]))
    sample = SegDataSample(metainfo={"img_shape": (224, 224)})
    masks = [torch.from_numpy(x[None, None, :224, :224]).byte() for x in (mask, ~mask)]
    with torch.no_grad(), model.autocast():
        supports = [model.encode_shots([Shot(query, x.to(model.device))]) for x in masks]
        monkeypatch.setattr(model, "embed", embed := Mock(side_effect=model.embed))
        first, second = (model.segment(query, [sample], [[x]])[0][0] for x in supports)
        assert embed.call_count == 1
        monkeypatch.setattr(model, "embedding_memory", None)
        expected = model.segment(query, [sample], [supports[1:]])[0][0]
    assert torch.equal(second, expected) and not torch.equal(first, expected)


def test_the_feature_memory_evicts_the_least_recently_used_image():
    memory, backbone = FeatureMemory(2), Mock(side_effect=lambda images: [2 * images])
    images = torch.arange(3.0)[:, None, None, None].expand(3, 3, 2, 2)
    for indices in ([0, 1], [0], [2], [0, 1, 2]):
        assert torch.equal(memory.extract(backbone, images[indices])[0], 2 * images[indices])
    computed = [call.args[0][:, 0, 0, 0].tolist() for call in backbone.call_args_list]
    assert computed == [[0, 1], [2], [1]]
