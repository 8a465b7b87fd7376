"""Test-time augmentation: flips are undone before the variants are merged."""

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch.testing import assert_close

from wsod_fss.datasets.pipelines import build_pipeline
from wsod_fss.models import FewShotTTAModel, WeakDetTTAModel

FLIP_AXES = {"horizontal": (-1,), "vertical": (-2,), "diagonal": (-2, -1)}
IMAGE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def create_variants(pack_type, direction, probabilities, image=IMAGE, **fields):
    flips = [{"type": "RandomFlip", "prob": p, "direction": direction} for p in probabilities]
    variants = [[{"type": "ResizeToMultiple", "size": 64, "keep_ratio": True}], flips]
    step = {"type": "TestTimeAug", "transforms": [*variants, [{"type": pack_type}]]}
    results = {"img": image.copy(), "ori_shape": image.shape[:2], **fields}
    return pseudo_collate([build_pipeline([step])(results)])


@pytest.mark.parametrize("direction", FLIP_AXES)
@torch.no_grad()
def test_a_detectors_flip_is_undone(direction, build_model):
    model, axes = WeakDetTTAModel(build_model("WCCN"), merge_iou=0.99), FLIP_AXES[direction]
    torch.nn.init.normal_(model.module.seg_head.classifier.weight)  # For boxes of several sizes.
    flipped_image = np.flip(IMAGE, [axis - 1 for axis in axes])
    (actual,) = model.test_step(create_variants("PackTagInputs", direction, [1.0]))
    (flipped,) = model.test_step(create_variants("PackTagInputs", direction, [0.0], flipped_image))
    boxes = flipped.pred_instances.bboxes.clone()
    for axis in axes:
        columns, side = ([0, 2], 128) if axis == -1 else ([1, 3], 96)
        boxes[:, columns] = side - boxes[:, columns[::-1]]
    assert_close(actual.pred_instances.bboxes, boxes)
    assert not torch.allclose(boxes, flipped.pred_instances.bboxes)
    expected_maps = {name: maps.flip(axes) for name, maps in flipped.pred_class_maps.items()}
    assert_close(actual.pred_class_maps, expected_maps)


@pytest.mark.parametrize("direction", FLIP_AXES)
@torch.no_grad()
def test_a_segmentors_probabilities_are_unflipped_and_averaged(direction, build_model):
    model, axes = FewShotTTAModel(build_model("BriNet")), FLIP_AXES[direction]
    supports = [{"img": IMAGE[:48, :64], "gt_seg_map": np.tri(48, 64, dtype=np.uint8)}]

    def predict(probabilities, image):
        batch = create_variants(
            "PackEpisodeInputs", direction, probabilities, image, supports=supports
        )
        return model.test_step(batch)[0].seg_logits.data.sigmoid()

    flipped = predict([0.0], np.flip(IMAGE, [axis - 1 for axis in axes]))
    expected = (predict([0.0], IMAGE) + flipped.flip(axes)) / 2
    assert_close(predict([0.0, 1.0], IMAGE), expected, atol=1e-6, rtol=0)
    assert (flipped - flipped.flip(axes)).abs().max() > 1e-4


def create_prediction(rows, tag_scores):
    rows = torch.tensor(rows).float().reshape(-1, 6)
    instances = InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long())
    return DetDataSample(
        pred_instances=instances, pred_tag_scores=torch.tensor(tag_scores), pred_class_maps={}
    )


def test_boxes_of_one_class_vote_by_their_scores(build_model):
    model = WeakDetTTAModel(build_model("WCCN"))
    first = create_prediction([[0, 0, 20, 20, 0.9, 0], [0, 0, 20, 20, 0.5, 1]], [1.0, 0.5])
    second = create_prediction([[4, 0, 20, 20, 0.3, 0]], [0.5, 0.0])
    merged, empty = model.merge_preds([[first, second], [create_prediction([], [0.0])] * 2])
    expected = create_prediction([[1, 0, 20, 20, 0.6, 0], [0, 0, 20, 20, 0.25, 1]], [0.75, 0.25])
    assert_close(dict(merged.pred_instances.items()), dict(expected.pred_instances.items()))
    assert_close(merged.pred_tag_scores, expected.pred_tag_scores)
    assert len(empty.pred_instances) == 0
