"""The parts of the `fit` recipe, on generated tokens."""

import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from wsod_fss.engine.hooks.instance_mining import select_balanced
from wsod_fss.models import DenseTargetAssigner, InstanceMiner, PaddedFeatures, WhiteningNeck
from wsod_fss.models.dense_heads.instance_heads import compute_extents
from wsod_fss.models.task_modules.components import find_components, split_components
from wsod_fss.models.task_modules.dense_targets import estimate_box_masks
from wsod_fss.models.task_modules.map_directions import TokenImage


def create_image(scene, boxes):
    """Channel `scene` is high everywhere, and channel 0 inside `boxes`."""
    tokens = 0.05 * torch.randn(20, 20, 16)
    tokens[..., scene] += 3
    for x1, y1, x2, y2 in boxes:
        tokens[y1:y2, x1:x2, 0] += 2
    return TokenImage(tokens, torch.ones(16))


@pytest.mark.parametrize("side", [3, 11])
def test_objects_are_found_although_the_scene_predicts_the_tag(side):
    torch.manual_seed(0)
    corners = torch.randint(1, 19 - side, (12, 2))
    boxes = torch.cat([corners, corners + side], dim=1)
    positives = [create_image(1, [box]) for box in boxes]
    localizer = InstanceMiner().fit_class(0, positives, [create_image(2, []) for _ in range(12)])
    assert localizer.splits == (side == 3) and (localizer.broad is None) == (side == 3)
    for image, box in zip(positives, boxes, strict=True):
        assert box_iou(localizer(image).bboxes, box[None]).item() > 0.6


def test_touching_peaks_are_split():
    class_map = np.zeros((5, 9), np.float32)
    class_map[1:4, 1:8] = [0.7, 1, 0.7, 0.6, 0.7, 0.9, 0.7]
    assert len(find_components(class_map, 0.5).boxes) == 1
    boxes = split_components(class_map, 0.5).boxes
    assert np.abs(boxes - [[1, 1, 4.5, 4], [4.5, 1, 8, 4]]).max() <= 0.5
    assert not len(split_components(0 * class_map, 0.5).boxes)


def test_the_neck_whitens_its_training_tokens():
    torch.manual_seed(0)
    tokens = torch.randn(900, 6) @ torch.randn(6, 6) + 5
    neck = WhiteningNeck([2, 4], channels=3, shrinkage=0)
    neck.fit(tokens)
    features = PaddedFeatures.from_levels(tokens.T.view(1, 6, 30, 30).split([2, 4], dim=1))
    projected = neck(features).levels[0].flatten(2)[0]
    assert torch.allclose(projected @ projected.T / 900, torch.eye(3), atol=0.01)


def test_run_lengths_reach_the_edges_of_a_mask():
    mask = torch.zeros(1, 12, 12)
    mask[0, 2:10, 1:7] = 1
    runs = (compute_extents(mask, [2])[0, 4, 2, -4:] + 0.7).exp()
    assert runs.tolist() == pytest.approx([5, 2, 6, 3], abs=1.2)


def assign_targets(tags, scores, **options):
    boxes = torch.tensor([[1.0, 1, 7, 7], [8, 8, 12, 12]])
    masks = estimate_box_masks(boxes, (12, 12)) & (torch.tensor(scores) > 0)[:, None, None]
    instances = InstanceData(
        bboxes=boxes, labels=torch.tensor([0, 0]), masks=masks, scores=torch.tensor(scores)
    )
    features = PaddedFeatures.from_levels([masks[None, :1].float()])
    return DenseTargetAssigner(**options)(features, [instances], torch.tensor([tags]))


def test_only_known_background_is_negative():
    _, targets = assign_targets([1, 1, 0, -1], [1.0, 0.0], paste_probability=0)
    negatives = targets.negative_weights[0]
    assert negatives[0, 11].tolist() == [1, 0, 1, 0] and negatives[4, 4].tolist() == [0, 0, 1, 0]
    assert not negatives[9, 9].any() and not targets.weights[0, 9, 9]


@pytest.mark.parametrize("seed", range(5))
def test_pasted_features_and_targets_agree(seed):
    torch.manual_seed(seed)
    features, targets = assign_targets([1], [1.0, 0.0], paste_probability=1)
    is_positive = targets.weights[0] > 0
    assert torch.equal(features.levels[0][0, 0] > 0, is_positive)
    centers, boxes = is_positive.nonzero().flip(1) + 0.5, targets.bboxes[0, is_positive]
    assert len(boxes.unique(dim=0)) > 1
    assert ((centers > boxes[:, :2] - 0.5) & (centers < boxes[:, 2:] + 0.5)).all()


def test_a_subset_keeps_rare_classes_and_preferred_images():
    tags = np.zeros((50, 2), int)
    tags[:40, 0], tags[45, 1] = 1, 1
    rows = select_balanced(tags, 5, preferred=[7])
    assert len(rows) == 5 and {7, 45} <= set(rows)


def test_annotated_boxes_correct_the_boxes_of_tagged_images():
    """The annotated boxes include three more rows than the features show, such as legs."""
    torch.manual_seed(0)
    corners = torch.randint(1, 5, (16, 2))
    visible = torch.cat([corners, corners + 11], dim=1)
    expected = visible + torch.tensor([0.0, 0, 0, 3])
    positives = [create_image(1, [box]) for box in visible]
    for image, box in zip(positives[:8], expected, strict=False):
        image.annotations = InstanceData(bboxes=box[None], labels=torch.tensor([0]))
    localizer = InstanceMiner().fit_class(0, positives, [create_image(2, []) for _ in range(12)])
    boxes = torch.cat([localizer(image).bboxes for image in positives[8:]])
    assert (boxes - expected[8:]).abs().max() < 1


def test_pasted_instances_include_much_smaller_ones():
    torch.manual_seed(0)
    boxes = torch.tensor([[2.0, 2, 22, 22]])
    masks, labels = estimate_box_masks(boxes, (32, 32)), torch.tensor([0])
    instances = InstanceData(bboxes=boxes, labels=labels, masks=masks, scores=torch.ones(1))
    features = PaddedFeatures.from_levels([torch.zeros(20, 1, 32, 32)])
    _, targets = DenseTargetAssigner()(features, [instances] * 20, torch.ones(20, 1))
    pasted = targets.bboxes[targets.weights > 0]
    pasted = pasted[((pasted > 0) & (pasted < 32)).all(dim=1)]  # Not clipped.
    assert (pasted[:, 2] - pasted[:, 0]).min().item() == pytest.approx(3, abs=0.1)
