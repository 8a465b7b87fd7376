"""Refining a segmentor's masks with SAM 2."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.task_modules.sam import DEFAULT_SAM_WEIGHTS, SAMPredictor
from wsod_fss.registry import MODELS
from wsod_fss.structures import FULL_IMAGE_BOX, extract_crop


@MODELS.register_module()
class SAMMaskRefiner:
    """Prompts SAM with the boxes of each class's `max_components` largest components.

    SAM's closest mask is blended in if its IoU with the component reaches `min_iou`.
    """

    def __init__(
        self,
        weights: str = DEFAULT_SAM_WEIGHTS,
        size: int = 672,
        min_iou: float = 0.6,
        max_components: int = 8,
    ) -> None:
        self.sam, self.min_iou = SAMPredictor(weights, size), min_iou
        self.max_components = max_components

    def get_source_size(self, input_size: int) -> int:
        """SAM reads the whole query at its own size."""
        return self.sam.size

    def __call__(self, source: Sequence[np.ndarray], scores: Tensor) -> Tensor:
        """`source_imgs` and (classes, h, w) probabilities -> (classes, size / 4, size / 4)."""
        side = self.sam.size // 4
        logits = resize(scores[None], (side, side))[0].logit(eps=1e-3)
        labels, boxes, components = [], [], []
        for label, mask in enumerate((logits > 0).byte().cpu().numpy()):
            _, regions, stats, _ = cv2.connectedComponentsWithStats(mask)
            for index in 1 + (-stats[1:, 4]).argsort()[: self.max_components]:
                x, y, width, height, _ = stats[index].tolist()
                labels.append(label)
                boxes.append([x, y, x + width, y + height])
                components.append(torch.from_numpy(regions == index).to(scores.device))
        if not boxes:
            return logits.sigmoid()
        image = extract_crop(source, FULL_IMAGE_BOX, (self.sam.size, self.sam.size))
        sam_logits, _ = self.sam(image, logits.new_tensor(boxes) / side)
        refined = logits.clone()
        for label, component, options in zip(labels, components, sam_logits, strict=True):
            masks = options > 0
            ious = (masks & component).sum((1, 2)) / (masks | component).sum((1, 2))
            iou, best = ious.max(dim=0)
            if iou >= self.min_iou:
                blend = logits[label].clamp(-4, 4) + options[best].clamp(-6, 6)
                # The class's other components keep their masks.
                region = component | (masks[best] & (logits[label] <= 0))
                refined[label] = torch.where(region, blend, refined[label])
        return refined.sigmoid()
