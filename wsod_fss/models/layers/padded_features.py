"""A batch of feature maps of several sizes, and operations on its locations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def stack_padded(maps: Sequence[Tensor]) -> Tensor:
    """Each (h, w, ...) -> (B, H, W, ...), zero-padded at the bottom and the right."""
    height, width = (max(item.shape[axis] for item in maps) for axis in (0, 1))
    if all(item.shape[:2] == (height, width) for item in maps):
        return torch.stack(list(maps))
    batch = maps[0].new_zeros((len(maps), height, width, *maps[0].shape[2:]))
    for index, item in enumerate(maps):
        batch[index, : item.shape[0], : item.shape[1]] = item
    return batch


@dataclass
class PaddedFeatures:
    """A detector's features. Inside a detector, box coordinates are in feature locations.

    Attributes:
        levels: each (B, C, H, W), all at the backbone's coarsest resolution.
        valid_mask: (B, 1, H, W) bool, false on padding.
        shapes: each image's unpadded (h, w).
    """

    levels: list[Tensor]
    valid_mask: Tensor
    shapes: list[tuple[int, int]]

    @classmethod
    def from_levels(cls, levels: Sequence[Sequence[Tensor] | Tensor]) -> "PaddedFeatures":
        """`levels[level][image]` is (C, h, w). Levels finer than the last are dropped."""
        shapes = [(item.shape[1], item.shape[2]) for item in levels[-1]]
        batches = [
            stack_padded([item.permute(1, 2, 0) for item in level]).permute(0, 3, 1, 2)
            for level in levels
            if level[0].shape[1:] == shapes[0]
        ]
        valid = stack_padded([batches[0].new_ones(shape, dtype=torch.bool) for shape in shapes])
        return cls(batches, valid[:, None], shapes)

    def get_box_scale(self, index: int) -> Tensor:
        """Return (w, h, w, h) on the CPU, which converts normalized boxes to feature locations."""
        return torch.tensor(self.shapes[index][::-1] * 2, dtype=torch.float32)

    def remove_padding(self, maps: Tensor, index: int) -> Tensor:
        """(B, ..., H, W) -> (..., h, w) of one image."""
        height, width = self.shapes[index]
        return maps[index, ..., :height, :width]

    def compute_affinity(self, temperature: float, level: int = -1) -> Tensor:
        """(B, HW, HW): each row is a softmax over the cosine similarities in one level."""
        tokens = self.levels[level].detach().flatten(2).mT
        normalized = F.normalize(tokens, dim=2).to(tokens.dtype)
        similarity = (normalized / temperature) @ normalized.mT
        if len(set(self.shapes)) > 1:
            similarity.masked_fill_(~self.valid_mask.flatten(2), -1e4)
        # In place on the CPU only, as MPS may not support an output that aliases the input.
        return torch.softmax(similarity, 2, out=similarity if similarity.is_cpu else None)


def normalize_by_peak(maps: Tensor) -> Tensor:
    """Divide each map of (B, C, H, W) by its maximum."""
    return maps / maps.amax(dim=(2, 3), keepdim=True).clamp(min=1e-12)


def compute_location_centers(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """(height, width, 2): x and y."""
    xs, ys = (torch.arange(side, device=device) + 0.5 for side in (width, height))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)


def apply_pointwise(layer: torch.nn.Module, maps: Tensor) -> Tensor:
    """Apply a linear layer to (B, C, H, W); on a CPU, far faster than a 1 x 1 convolution."""
    return layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
