"""Candidate boxes as WCCN's paper selects them: the proposals that match a class's map."""

from collections.abc import Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import box_iou

from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.models.task_modules.components import find_components
from wsod_fss.models.task_modules.instances import concatenate_boxes
from wsod_fss.registry import MODELS


@MODELS.register_module()
class CAMProposalGenerator(nn.Module):
    """The box of each map component at each threshold, and the proposals that overlap it most.

    A candidate's score is its component's relative mass times its IoU with the component's box.

    Args:
        secondary_weight: multiplies the scores at every threshold but the first. Higher thresholds
            separate touching objects, but more often give a part of one.
    """

    def __init__(
        self,
        level_channels: Sequence[int],
        thresholds: Sequence[float] = (0.2, 0.35, 0.5),
        proposals_per_component: int = 3,
        secondary_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.thresholds, self.proposals_per_component = thresholds, proposals_per_component
        self.secondary_weight = secondary_weight

    def forward(
        self,
        features: PaddedFeatures,
        maps: Tensor,
        pairs: Tensor,
        proposals: Sequence[Tensor],
        targets: Sequence[InstanceData] | None = None,
    ) -> tuple[InstanceData, dict[str, Tensor]]:
        """Return the training candidates, and this part's own losses, of which there are none."""
        return self.predict(features, maps, pairs, proposals), {}

    def predict(
        self, features: PaddedFeatures, maps: Tensor, pairs: Tensor, proposals: Sequence[Tensor]
    ) -> InstanceData:
        """Select candidates from (B, C, H, W) `maps`, for each (image, class) row of `pairs`."""
        cpu_maps, parts = maps.cpu(), []
        for index, label in pairs.tolist():
            class_map = features.remove_padding(cpu_maps, index)[label].contiguous().numpy()
            for rank, threshold in enumerate(self.thresholds):
                boxes, mass, _ = map(torch.from_numpy, find_components(class_map, threshold))
                mass = mass * (self.secondary_weight if rank else 1)
                count = min(self.proposals_per_component, len(proposals[index]))
                overlap, nearest = box_iou(boxes, proposals[index]).topk(count, dim=1)
                scores = (mass[:, None] * overlap).flatten()
                parts.append((index, boxes, label, mass))
                parts.append((index, proposals[index][nearest.flatten()], label, scores))
        return concatenate_boxes(parts).to(maps.device)
