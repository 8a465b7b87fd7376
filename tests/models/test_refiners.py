"""The refiners of pseudo labels and of few-shot masks."""

import cv2
import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from torch.testing import assert_close

from wsod_fss.models import CAMPseudoLabelRefiner, SAMMaskRefiner, SAMPseudoLabelRefiner
from wsod_fss.models.task_modules.instances import filter_by_relative_score

IMAGE = np.zeros((64, 64, 3), np.uint8)


def create_mask(box, side):
    x1, y1, x2, y2 = (round(side * value) for value in box)
    mask = torch.zeros(side, side, dtype=torch.bool)
    mask[y1:y2, x1:x2] = True
    return mask


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.fixture
def mock_sam(monkeypatch):
    """Make SAM return the masks of three given boxes for every prompt; return the prompts."""

    def patch(*mask_boxes):
        prompts = []

        class MockPredictor:
            def __init__(self, weights, size):
                self.size = size

            def __call__(self, image, boxes):
                prompts.extend(boxes.tolist())
                masks = torch.stack([create_mask(box, self.size // 4) for box in mask_boxes])
                return (20.0 * masks - 10).expand(len(boxes), -1, -1, -1), torch.ones(len(boxes), 3)

        for module in ("segmentors.sam_refiner", "task_modules.pseudo_label_refiners"):
            monkeypatch.setattr(f"wsod_fss.models.{module}.SAMPredictor", MockPredictor)
        return prompts

    return patch


def test_a_component_is_the_mask_of_the_one_box_that_matches_it():
    single, merged = [0, 0, 0.5, 0.25], [0, 0.5, 1, 1]
    maps = (create_mask(single, 16) | create_mask(merged, 16)).float()[None]
    boxes = torch.tensor([[0, 0, 0.45, 0.25], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]])
    instances = InstanceData(bboxes=boxes, labels=torch.zeros(3, dtype=torch.long))
    refined = CAMPseudoLabelRefiner(threshold=0.5)(maps, instances)
    assert_close(refined.bboxes, torch.cat([torch.tensor([single]), boxes[1:]]))
    assert refined.scores.tolist() == pytest.approx([0.9, 0, 0])
    assert compute_iou(refined.masks[0], create_mask(single, 112)) > 0.97
    assert not refined.masks[1:].any()


def test_the_sam_mask_that_matches_the_map_becomes_the_pseudo_label(mock_sam):
    part, whole, full_image = [0.25, 0.25, 0.5, 0.5], [0.25, 0.25, 0.75, 0.75], [0, 0, 1, 1]
    mock_sam(part, whole, full_image)
    maps = torch.stack([create_mask(whole, 8), create_mask([0, 0, 0.125, 0.125], 8)]).float()
    boxes = torch.tensor([[0.2, 0.2, 0.8, 0.8], [0.2, 0.2, 0.7, 0.7], [0.2, 0.2, 0.8, 0.8]])
    instances = InstanceData(bboxes=boxes, labels=torch.tensor([0, 0, 1]))
    refined = SAMPseudoLabelRefiner()(maps, instances, IMAGE)
    # The second box is a duplicate, and the third has no activation.
    assert (refined.bboxes.tolist(), refined.labels.tolist()) == ([whole], [0])
    assert torch.equal(refined.masks[0], create_mask(whole, 112))


def test_a_sam_mask_replaces_only_the_component_that_it_overlaps(mock_sam):
    coarse, exact, other = [0, 0, 0.5, 0.5], [0, 0, 0.5, 0.625], [0.75, 0.75, 1, 1]
    prompts = mock_sam([0, 0, 1, 1], exact, [0, 0, 0.125, 0.125])
    scores = 0.1 + 0.8 * (create_mask(coarse, 16) | create_mask(other, 16))
    refined = SAMMaskRefiner(size=64)([IMAGE], torch.stack([scores, torch.zeros(16, 16)])) > 0.5
    assert prompts == [coarse, other]
    assert torch.equal(refined[0], create_mask(exact, 16) | create_mask(other, 16))
    assert not refined[1].any()


def test_a_segmentor_passes_its_masks_to_the_refiner(mock_sam, build_model, create_batch):
    prompts = mock_sam(*[[0, 0, 1, 0.75]] * 3)
    model = build_model("BriNet", mask_refiner={"type": "SAMMaskRefiner", "size": 64})
    model.decoder.decode[-1].bias.data += 2
    with torch.no_grad():
        (sample,) = model.test_step(create_batch(model, [(48, 64)]))
    assert prompts == [[0, 0, 1, 1]]
    assert (
        compute_iou(sample.pred_sem_seg.data[0, :, 16:112] == 1, create_mask([0, 0, 1, 0.75], 96))
        > 0.95
    )


def test_real_sam_turns_a_square_mask_into_the_disc_under_it(monkeypatch):
    from transformers import Sam2Model

    inputs, embed = [], Sam2Model.get_image_embeddings
    monkeypatch.setattr(
        Sam2Model, "get_image_embeddings", lambda *args: inputs.append(args[1]) or embed(*args)
    )
    disc = cv2.circle(np.zeros((224, 224), np.uint8), (80, 120), 56, 1, -1)
    image = np.where(disc[..., None], np.uint8([0, 0, 255]), np.uint8([200, 180, 160]))
    square = create_mask(np.divide([24, 64, 136, 176], 224), 56)
    refined = SAMMaskRefiner(size=224)([image], 0.1 + 0.8 * square[None])[0] > 0.5
    expected = torch.from_numpy(disc[2::4, 2::4] == 1)
    assert compute_iou(refined, expected) > 0.93 > 0.8 > compute_iou(square, expected)
    normalized_red = [2.249, -2.036, -1.804]
    assert inputs[0][0, :, 120, 80].tolist() == pytest.approx(normalized_red, abs=1e-3)


def test_relative_scores_are_compared_within_a_class():
    scores, labels = torch.tensor([0.8, 0.3, 0.5, 0.2]), torch.tensor([0, 0, 0, 2])
    kept = filter_by_relative_score(InstanceData(scores=scores, labels=labels), 0.5)
    assert torch.equal(kept.scores, scores[[0, 2, 3]])
