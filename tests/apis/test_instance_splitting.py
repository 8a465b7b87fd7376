import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsod_fss.apis.inferencers.instance_splitting import InstanceSplitter
from wsod_fss.results import Segmentation


def split(score_maps, size, object_size=30, shift=1):
    count = len(score_maps)
    result = Segmentation(list("abc")[:count], size, np.ones(count), score_maps)
    return result, InstanceSplitter()(result, [object_size] * count, [shift] * count)


def test_touching_discs_are_separated_a_bar_is_not_and_a_speck_is_dropped():
    score_maps = np.zeros((2, 100, 100), np.float32)
    for center in [(20, 20), (40, 20), (30, 38)]:
        cv2.circle(score_maps[0], center, 11, 1, -1)
    score_maps[0, 90, 90], score_maps[1, 70:80, 10:90] = 1, 0.9
    _, instances = split(score_maps, (200, 300))
    assert instances.labels.tolist() == [0, 0, 0, 1]
    centers = sorted(((instances.boxes[:3, :2] + instances.boxes[:3, 2:]) / 2).tolist())
    assert np.allclose(centers, [(61, 41), (91, 77), (121, 41)], atol=4)
    assert instances.boxes[3].tolist() == [30, 140, 270, 160]
    assert instances.scores[3] == pytest.approx(0.9)


def test_an_everyday_closeup_keeps_its_head():
    score_maps = np.zeros((1, 100, 100), np.float32)
    cv2.circle(score_maps[0], (40, 60), 28, 1, -1)
    cv2.circle(score_maps[0], (70, 32), 15, 1, -1)
    assert [len(split(score_maps, (100, 100), shift=shift)[1]) for shift in (0, 1)] == [1, 2]


def test_an_empty_mask_has_no_instances():
    _, instances = split(np.zeros((1, 8, 8), np.float32), (16, 20))
    assert (instances.boxes.shape, instances.masks.shape) == ((0, 4), (0, 16, 20))


@settings(max_examples=15)
@given(st.integers(0, 100), st.tuples(st.integers(16, 90), st.integers(16, 90)))
def test_instances_are_disjoint_parts_of_the_mask_with_tight_boxes(seed, size):
    coarse = np.random.default_rng(seed).random((2, 8, 8), np.float32)
    result, instances = split(np.stack([cv2.resize(x, (40, 40)) for x in coarse]), size, 0)
    assert instances.masks.sum(0).max() == 1
    assert instances.masks.sum() > 0.97 * np.count_nonzero(result.mask)
    for mask, box, label in zip(instances.masks, instances.boxes, instances.labels, strict=True):
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        assert box.tolist() == [x, y, x + width, y + height]
        assert (result.mask[mask] == label + 1).all()
