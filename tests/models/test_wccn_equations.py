"""WCCN's losses against slow, literal versions, and the gradients of unknown tags."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from wsod_fss.models import (
    BoxVoting,
    CAMProposalGenerator,
    LocationHead,
    MatrixRoIPool,
    PaddedFeatures,
    SegmentationHead,
)
from wsod_fss.models.detectors.oicr import assign_seed_labels
from wsod_fss.models.losses.tag_losses import (
    compute_binary_tag_loss,
    compute_softmax_tag_loss,
    compute_weak_segmentation_loss,
)
from wsod_fss.models.roi_heads.mil_head import compute_bag_scores
from wsod_fss.models.task_modules.components import find_components

TAGS = torch.tensor([[1, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("avg", np.mean),
        ("max", max),
        ("top", lambda location_logits: np.mean(sorted(location_logits)[-4:])),
    ],
)
def test_location_loss_is_one_binary_loss_per_class_and_ignores_padding(pooling, pool):
    head = LocationHead(5, 3, pooling=pooling, topk=4)
    torch.nn.init.normal_(head.classifier.weight)
    images = [torch.randn(1, 5, 3, 4), torch.randn(1, 5, 4, 2)]
    terms = []
    for features, tags in zip(images, TAGS, strict=True):
        location_logits = head.classifier(features[0].flatten(1).T)
        for label, tag in enumerate(tags):
            p = 1 / (1 + math.exp(-pool(location_logits[:, label].tolist())))
            terms.append(-math.log(p if tag else 1 - p))
    padded = PaddedFeatures.from_levels([[features[0] for features in images]])
    loss = compute_binary_tag_loss(head.pool(head(padded), padded), TAGS)
    assert loss.item() == pytest.approx(np.mean(terms), rel=1e-5)


def test_mil_loss_is_the_softmax_of_each_bags_maximum():
    f, img_indices, expected = torch.randn(7, 3), torch.tensor([0, 0, 1, 0, 1, 1, 1]), 0
    for img_index, y in enumerate(TAGS):
        score = [max(f[img_indices == img_index, i].tolist()) for i in range(3)]
        p = [math.exp(value) / sum(map(math.exp, score)) for value in score]
        expected -= sum(y[i] * math.log(p[i]) for i in range(3)) / 2
    assert_close(compute_softmax_tag_loss(compute_bag_scores(f, img_indices, 2), TAGS), expected)


def test_segmentation_loss_has_its_three_terms():
    s, g = torch.randn(2, 4, 3, 3), torch.randint(4, (2, 3, 3))
    alpha, expected = torch.rand(2, 3, 3) * (torch.rand(2, 3, 3) > 0.3), 0
    for img_index, tags in enumerate(TAGS.tolist()):
        big_s = (s[img_index].exp() / s[img_index].exp().sum(0)).flatten(1).T
        peak = [big_s[big_s[:, c].argmax(), c].item() for c in range(4)]
        present = [math.log(peak[c]) for c, y in enumerate([1, *tags]) if y]
        absent = [math.log(1 - peak[c]) for c, y in enumerate([1, *tags]) if not y]
        weights, targets = alpha[img_index].flatten(), g[img_index].flatten()
        supervised = sum(weights[i] * big_s[i, targets[i]].log() for i in range(9)) / weights.sum()
        expected -= (np.mean(present) + np.mean(absent) + supervised) / 2
    valid = torch.ones(2, 1, 3, 3, dtype=torch.bool)
    assert_close(compute_weak_segmentation_loss(s, TAGS, g, alpha, valid), expected)


def test_an_unknown_class_gets_no_gradient_in_any_stage():
    tags = torch.tensor([[1, -1, 0]])
    logits, location_logits = (
        torch.randn(*shape, requires_grad=True) for shape in [(1, 3), (1, 4, 2, 2)]
    )
    ones = torch.ones(1, 2, 2)
    for loss in (compute_binary_tag_loss, compute_softmax_tag_loss):
        (gradient,) = torch.autograd.grad(loss(logits, tags), logits)
        assert (gradient[0] != 0).tolist() == [True, False, True]
    compute_weak_segmentation_loss(
        location_logits, tags, ones.long(), ones, ones[None].bool()
    ).backward()
    assert location_logits.grad[0].flatten(1).any(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize(("second_tag", "expected_alpha"), [(0, [1, 0, 1, 1]), (-1, [1, 0, 0, 1])])
def test_an_unknown_classs_region_is_not_a_background_target(second_tag, expected_alpha):
    maps = torch.tensor([[[[1.0, 0.2, 0, 0]], [[0, 0, 1.0, 0]]]])
    tags, predicted = torch.tensor([[1, second_tag]]), torch.ones(1, 2, dtype=torch.bool)
    target, alpha = SegmentationHead(1, 2).get_targets(maps, predicted, tags)
    assert (target.flatten().tolist(), alpha.flatten().tolist()) == ([1, 0, 0, 0], expected_alpha)


def test_oicr_propagates_labels_from_the_best_box_and_ignores_unknown_classes():
    boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 9, 9], [0, 6, 2, 8.0]])
    scores = torch.tensor([[0.8, 0], [0.1, 0], [0, 0.5], [0, 0]])
    labels, weights = assign_seed_labels(scores, boxes, torch.tensor([1, -1]))
    assert labels.tolist() == [1, 1, 0, 0]
    assert weights.tolist() == pytest.approx([0.8, 0.8, 0, 0.8])


@given(st.integers(0, 5), st.integers(0, 4), st.integers(2, 5), st.integers(2, 4))
def test_a_rectangles_component_has_its_box(x, y, width, height):
    class_map = np.zeros((8, 10), np.float32)
    class_map[y : y + height, x : x + width] = 1
    components = find_components(class_map, 0.5)
    assert components.boxes.tolist() == [[x, y, x + width, y + height]]
    assert np.array_equal(components.instance_map == 0, class_map == 1)


def test_candidates_are_the_components_box_and_its_nearest_proposal():
    maps = torch.zeros(1, 2, 8, 8)
    maps[0, 1, 2:6, 1:5] = 1
    proposals = torch.tensor([[6, 6, 8, 8], [1, 2, 5, 7.0], [0, 0, 8, 8]])
    generator = CAMProposalGenerator([], thresholds=[0.5], proposals_per_component=1)
    candidates, _ = generator(
        PaddedFeatures.from_levels([maps]), maps, torch.tensor([[0, 1]]), [proposals]
    )
    assert candidates.bboxes.tolist() == [[1, 2, 5, 6], [1, 2, 5, 7]]
    assert candidates.scores.tolist() == pytest.approx([1, 0.8])


def test_votes_separate_two_touching_objects():
    left, right = [0, 0, 4, 6.0], [4, 0, 8, 6.0]
    votes = torch.tensor([[left] * 24 + [right] * 23 + [[0, 0, 12, 12]]])
    boxes, scores = BoxVoting(num_votes=48, max_per_class=4, distinct_iou=0.45)(
        votes, torch.full((1, 48), 0.9), torch.ones(1, 48)
    )
    assert_close(boxes[0, :2][boxes[0, :2, 0].argsort()], torch.tensor([left, right]))
    assert scores[0, 1] > 5 * scores[0, 2] > scores[0, 3] == 0


def test_an_overlapped_object_keeps_a_fraction_of_its_score():
    front, behind = [0.0, 0, 6, 4], [2.0, 0, 8, 4]
    votes, ones = torch.tensor([[front] * 24 + [behind] * 8]), torch.ones(1, 32)
    strict = {"num_votes": 32, "max_per_class": 3, "merge_iou": 0.7, "support_iou_threshold": 0.7}
    undecayed = BoxVoting(**strict, distinct_iou=0.55)(votes, ones, ones)[1]
    boxes, scores = BoxVoting(**strict, soft_nms_decay=0.2)(votes, ones, ones)
    assert_close(boxes[0, :2], torch.tensor([front, behind]))
    assert_close(scores, undecayed * torch.tensor([1, 0.2, 0]))
    assert BoxVoting(**strict)(votes, ones, ones)[1][0, 1] == 0 < scores[0, 1]


@given(st.integers(0, 1), st.integers(0, 2), st.integers(0, 3), st.integers(1, 3))
def test_matrix_pooling_averages_each_bin(img_index, x, y, bin_size):
    features, side = torch.randn(2, 3, 9, 8), 2 * bin_size
    pooled = MatrixRoIPool(2)(
        [features], torch.tensor([[img_index, x, y, x + side, y + side]]).float()
    )
    assert_close(
        pooled[0], F.avg_pool2d(features[img_index, :, y : y + side, x : x + side], bin_size)
    )


def test_components_of_further_thresholds_get_the_secondary_weight():
    maps = torch.zeros(1, 1, 4, 9)
    maps[0, 0, :, :8] = torch.tensor([1, 1, 1, 0.6, 0.6, 1, 1, 1])
    generator = CAMProposalGenerator([], thresholds=[0.5, 0.8], secondary_weight=0.25)
    features, pairs = PaddedFeatures.from_levels([maps]), torch.tensor([[0, 0]])
    candidates = generator.predict(features, maps, pairs, [torch.zeros(0, 4)])
    assert candidates.bboxes[:, 0].round().tolist() == [0, 0, 5]
    assert candidates.scores.tolist() == pytest.approx([1, 0.25, 0.25], abs=0.04)
