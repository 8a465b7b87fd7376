"""Refiners turn a partly trained detector's boxes into pseudo labels with masks.

A refiner is called with one image's peak-normalized `maps` (C, h, w), its `instances` (normalized
`bboxes`, `labels`) and, if it sets `image_size`, the BGR image at that size. It returns `bboxes`,
`labels`, `scores` and `masks` (N, `PSEUDO_MASK_SIZE`, `PSEUDO_MASK_SIZE`), on the CPU.
"""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from wsod_fss.models.layers.padded_features import compute_location_centers
from wsod_fss.models.task_modules.components import find_components
from wsod_fss.models.task_modules.sam import DEFAULT_SAM_WEIGHTS, SAMPredictor
from wsod_fss.registry import MODELS
from wsod_fss.structures import PSEUDO_MASK_SIZE, compute_mask_box

MASK_SHAPE = (PSEUDO_MASK_SIZE, PSEUDO_MASK_SIZE)


@MODELS.register_module()
class CAMPseudoLabelRefiner:
    """Gives a box the mask of the map component above `threshold` whose box has `min_iou` with it.

    A component that merges several objects matches no box, and so stops being a target.
    """

    image_size = None

    def __init__(self, threshold: float = 0.45, min_iou: float = 0.6) -> None:
        self.threshold, self.min_iou = threshold, min_iou

    def __call__(self, maps: Tensor, instances: InstanceData, image: None = None) -> InstanceData:
        maps, boxes, labels = maps.cpu(), instances.bboxes.cpu().clone(), instances.labels.cpu()
        scores = torch.zeros(len(boxes))
        masks = torch.zeros(len(boxes), *MASK_SHAPE, dtype=torch.bool)
        for label in labels.unique().tolist():
            class_map = maps[label].contiguous().numpy()
            components = find_components(class_map, self.threshold)
            scale = torch.tensor(class_map.shape[::-1] * 2)
            component_boxes = torch.from_numpy(components.boxes) / scale
            ious = box_iou(component_boxes, boxes) * (labels == label)
            for component, (iou, index) in enumerate(zip(*ious.max(dim=1), strict=True)):
                if iou >= self.min_iou:
                    is_kept = (components.instance_map == component) | (class_map <= self.threshold)
                    mask = cv2.resize(class_map * is_kept, MASK_SHAPE) > self.threshold
                    boxes[index], scores[index] = component_boxes[component], iou
                    masks[index] = torch.from_numpy(mask)
        return InstanceData(bboxes=boxes, labels=labels, scores=scores, masks=masks)


@MODELS.register_module()
class SAMPseudoLabelRefiner:
    """Prompts SAM 2 with each box, and keeps the mask that best matches the class's map.

    Args:
        size: SAM's input size in pixels.
        map_thresholds: the map values at which a location starts to count, and counts fully.
        min_score, nms_iou: filter the resulting instances.
    """

    def __init__(
        self,
        weights: str = DEFAULT_SAM_WEIGHTS,
        size: int = 448,
        map_thresholds: tuple[float, float] = (0.3, 0.6),
        min_score: float = 0.05,
        nms_iou: float = 0.6,
    ) -> None:
        self.sam, self.image_size = SAMPredictor(weights, size), size
        self.map_thresholds, self.min_score, self.nms_iou = map_thresholds, min_score, nms_iou

    def __call__(self, maps: Tensor, instances: InstanceData, image: np.ndarray) -> InstanceData:
        logits, quality = (part.cpu() for part in self.sam(image, instances.bboxes))
        maps, boxes, labels = maps.cpu(), instances.bboxes.cpu(), instances.labels.cpu()
        masks = F.interpolate(logits, MASK_SHAPE, mode="bilinear") > 0
        mask_boxes = torch.tensor([list(map(compute_mask_box, row)) for row in masks.numpy()])

        shape, (low, high) = (maps.shape[1], maps.shape[2]), self.map_thresholds
        cover, class_maps = F.adaptive_avg_pool2d(masks.float(), shape), maps[labels, None]
        centers = compute_location_centers(*shape) / torch.tensor(shape[::-1])
        prompts = boxes[:, None, None, None]
        in_box = ((centers > prompts[..., :2]) & (centers < prompts[..., 2:])).all(dim=-1)
        expected, activation = class_maps * in_box * (class_maps > low), class_maps / high
        precision = (cover * activation.clamp(max=1)).sum((2, 3)) / (cover.sum((2, 3)) + 1e-3)
        recall = (cover * expected).sum((2, 3)) / (expected.sum((2, 3)) + 1e-3)
        box_ious = bbox_overlaps(mask_boxes, boxes[:, None])[..., 0]
        scores, best = (quality * precision * (recall * box_ious).sqrt()).max(dim=1)

        rows = torch.arange(len(boxes))
        refined = InstanceData(
            bboxes=mask_boxes[rows, best], labels=labels, scores=scores, masks=masks[rows, best]
        )[scores > self.min_score]
        return refined[batched_nms(refined.bboxes, refined.scores, refined.labels, self.nms_iou)]
