"""Operations on `InstanceData`. The boxes of a whole batch carry `img_indices`."""

from collections.abc import Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor


def concatenate_boxes(parts: Sequence[tuple[int, Tensor, int | Tensor, Tensor]]) -> InstanceData:
    """Join (image index, boxes, label or labels, scores) tuples, on the CPU."""
    rows = [
        (torch.full((len(boxes),), index), boxes, torch.as_tensor(label).expand(len(boxes)), scores)
        for index, boxes, label, scores in [(0, torch.zeros(0, 4), 0, torch.zeros(0)), *parts]
    ]
    img_indices, bboxes, labels, scores = map(torch.cat, zip(*rows, strict=True))
    return InstanceData(img_indices=img_indices, bboxes=bboxes, labels=labels, scores=scores)


def convert_to_rois(instances: InstanceData) -> Tensor:
    """(N, 5): the image index, then xyxy."""
    return torch.cat([instances.img_indices[:, None].to(instances.bboxes), instances.bboxes], dim=1)


def filter_by_relative_score(instances: InstanceData, threshold: float) -> InstanceData:
    """Keep one image's boxes that score at least `threshold` times their class's best."""
    scores, labels = instances.scores, instances.labels
    best = scores.new_zeros(int(labels.max()) + 1 if len(labels) else 0)
    return instances[scores >= threshold * best.scatter_reduce(0, labels, scores, "amax")[labels]]
