"""Per-location training targets from instances, and copy-paste on feature maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.models.layers.padded_features import PaddedFeatures, compute_location_centers
from wsod_fss.models.losses.tag_losses import compute_tag_weights
from wsod_fss.registry import MODELS


class DenseTargets(NamedTuple):
    """The supervision of a batch. Boxes are in feature locations.

    Attributes:
        bboxes, labels: (B, H, W, 4) and (B, H, W), of the instance at each location.
        weights: (B, H, W), positive inside the instances' masks.
        negative_weights: (B, H, W, C), of each class's loss for being background.
    """

    bboxes: Tensor
    labels: Tensor
    weights: Tensor
    negative_weights: Tensor

    def compute_class_loss(self, logits: Tensor, min_positives: int = 30) -> Tensor:
        """A focal loss of (B, H, W, C) logits, in which small and large instances count alike."""
        is_positive = self.weights > 0
        positives = logits[is_positive].gather(1, self.labels[is_positive][:, None])[:, 0]
        weights = self.weights[is_positive]
        negatives = F.softplus(logits) * logits.detach().sigmoid() * self.negative_weights
        positive_loss = (F.softplus(-positives) * weights).sum() / weights.sum().clamp(min=1e-6)
        return 0.5 * positive_loss + negatives.sum() / (len(weights) + min_positives)


def estimate_box_masks(
    boxes: Tensor, shape: tuple[int, int], class_maps: Tensor | None = None
) -> Tensor:
    """(N, 4) boxes in feature locations -> (N, h, w) non-empty masks of their objects.

    A mask is the box's inscribed ellipse or, given (N, h, w) maps, the high values in the box.
    """
    centers, radii = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    offsets = compute_location_centers(*shape) - centers[:, None, None]
    offsets = offsets.abs() / radii.clamp(min=0.71)[:, None, None]
    distances = offsets.square().sum(dim=3)
    is_center = distances <= distances.amin(dim=(1, 2), keepdim=True).clamp(min=0.1)
    if class_maps is None:
        return is_center | (distances < 0.8)
    values = class_maps * (offsets.amax(dim=3) <= 1)
    return is_center | (values * (1 - 0.3 * distances) > 0.5 * values.amax((1, 2), keepdim=True))


@MODELS.register_module()
@dataclass
class DenseTargetAssigner:
    """Assigns locations to instances, and pastes rows of the batch's instances into its features.

    Pasted instances touch each other and have known boxes, which pseudo labels of crowds lack.

    Attributes:
        size_balance: 0 weights all locations equally, and 1 all instances.
        inside_weight: the negative weight of a present class inside a box but outside its mask.
        paste_probability, paste_rows, paste_weight: the fraction of images that get this many
            rows, and the weight of a pasted instance.
        paste_scales: the range of a row's scale, which is sampled log-uniformly. Distant animals of
            a herd are far smaller than any instance that is mined.
        min_paste_side: an instance is not scaled below this many locations.
        max_unscaled_side: an instance of up to this many keeps its size, as omitting some of so few
            locations distorts it.
    """

    size_balance: float = 0.6
    inside_weight: float = 0.1
    paste_probability: float = 0.8
    paste_rows: int = 2
    paste_weight: float = 0.4
    paste_scales: tuple[float, float] = (0.15, 1.1)
    min_paste_side: int = 3
    max_unscaled_side: int = 5

    def __call__(
        self, features: PaddedFeatures, instances: Sequence[InstanceData], tags: Tensor
    ) -> tuple[PaddedFeatures, DenseTargets]:
        """Return the features after pasting, and their targets.

        `instances` have `bboxes`, `labels`, disjoint `masks` and `scores`, on the CPU like the
        (B, C) `tags`. An instance of score 0 is a region to ignore.
        """
        shape = features.valid_mask.shape[2:]
        table = torch.zeros(len(tags), *shape, 6)  # A box, its label and its weight.
        negative_weights = torch.zeros(len(tags), *shape, tags.shape[1])
        for index, (items, (height, width)) in enumerate(
            zip(instances, features.shapes, strict=True)
        ):
            areas = items.masks.sum(dim=(1, 2)).clamp(min=1)
            weights = items.scores**2 * areas**-self.size_balance
            rows = torch.cat([items.bboxes, items.labels[:, None], weights[:, None]], dim=1)
            numbers = (items.masks * torch.arange(1, len(items) + 1)[:, None, None]).sum(dim=0)
            table[index, :height, :width] = F.pad(rows, (0, 0, 1, 0))[numbers]
            negative_weights[index, :height, :width] = self._weight_negatives(items, tags[index])
        sources = self._paste_rows(table, instances, features.shapes)
        labels, weights = table[..., 4].long(), table[..., 5]
        negative_weights.scatter_reduce_(
            3, labels[..., None], 1.0 * (weights == 0)[..., None], "amin"
        )
        tokens = features.levels[-1].permute(0, 2, 3, 1).flatten(0, 2)
        level = tokens[sources.to(tokens.device)].permute(0, 3, 1, 2)
        targets = (x.to(tokens.device) for x in (table[..., :4], labels, weights, negative_weights))
        return replace(features, levels=[level]), DenseTargets(*targets)

    def _weight_negatives(self, instances: InstanceData, tags: Tensor) -> Tensor:
        """(h, w, C). A present class without an instance could be anywhere, so it has none."""
        centers, boxes = compute_location_centers(*instances.masks.shape[1:]), instances.bboxes
        is_inside = (centers > boxes[:, None, None, :2]) & (centers < boxes[:, None, None, 2:])
        is_inside, is_ignored = is_inside.all(dim=3), instances.scores == 0
        is_located = torch.isin(torch.arange(len(tags)), instances.labels[~is_ignored])
        present_weights = torch.where(is_inside.any(dim=0), self.inside_weight, 1.0)[..., None]
        weights = torch.where(
            tags == PRESENT, present_weights * is_located, compute_tag_weights(tags)
        )
        return weights * ~is_inside[is_ignored].any(dim=0)[..., None]

    def _paste_rows(
        self, table: Tensor, instances: Sequence[InstanceData], shapes: Sequence[tuple[int, int]]
    ) -> Tensor:
        """Update `table`, and return the flat index of each location's source, (B, H, W)."""
        original = np.arange(table[..., 0].numel()).reshape(table.shape[:3])
        sources, random = original.copy(), np.random.default_rng(int(torch.randint(1 << 31, ())))
        keys = [(index, row) for index, items in enumerate(instances) for row in range(len(items))]
        boxes, labels = (
            torch.cat([x[key] for x in instances]).numpy() for key in ("bboxes", "labels")
        )
        odds = torch.cat([x.scores**4 * x.masks.flatten(1).any(1) for x in instances]).double()
        for index, shape in enumerate(shapes):
            if not odds.any() or random.random() >= self.paste_probability:
                continue
            for label in random.choice(np.unique(labels[odds.numpy() > 0]), self.paste_rows):
                class_odds = odds.numpy() * (labels == label)
                for key, scale, offset in self._plan_row(boxes, class_odds, shape, random):
                    source, row = keys[key]
                    mask = instances[source].masks[row].numpy()
                    destination, origin = _transform_mask(mask, scale, offset, shape)
                    box = (boxes[key] * scale + np.tile(offset, 2)).clip(0, shape[::-1] * 2)
                    if len(origin[0]) and (box[2:] > box[:2]).all():
                        weight = self.paste_weight * len(origin[0]) ** -self.size_balance
                        table.numpy()[index][destination] = [*box, label, weight]
                        sources[index][destination] = original[source][origin]
        return torch.from_numpy(sources)

    def _plan_row(
        self,
        boxes: np.ndarray,
        odds: np.ndarray,
        shape: tuple[int, int],
        random: np.random.Generator,
    ) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield the index, scale and xy offset of 2 to 4 `boxes`, each touching the one before."""
        x, y = random.uniform(-0.1, 0.6) * shape[1], random.uniform(0.2, 0.8) * shape[0]
        row_scale = np.exp(random.uniform(*np.log(self.paste_scales)))
        for index in random.choice(len(boxes), random.integers(2, 5), p=odds / odds.sum()):
            size = boxes[index, 2:] - boxes[index, :2]
            scale = row_scale * random.uniform(0.8, 1.25) * min(1, 0.6 * max(shape) / size.max())
            is_scalable = size.max() > self.max_unscaled_side
            scale = np.clip(scale, self.min_paste_side / size.max(), 1) if is_scalable else 1
            width, height = size * scale
            corner = np.array([x, y + random.uniform(-0.8, -0.2) * height]).round()
            yield index, scale, corner - boxes[index, :2].round() * scale
            x += width * random.uniform(0.6, 1.15)


def _transform_mask(
    mask: np.ndarray, scale: float, offset: np.ndarray, shape: tuple[int, int]
) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Return the locations of a `shape` map that the moved `mask` covers, and their sources."""
    padded = np.pad(mask, (0, 1))  # Indices outside the mask are clipped to the padding.
    ys, xs = (
        np.floor((np.arange(length) + 0.5 - shift) / scale).astype(int).clip(-1, limit)
        for length, shift, limit in zip(shape, offset[::-1], mask.shape, strict=True)
    )
    rows, columns = padded[ys][:, xs].nonzero()
    return (rows, columns), (ys[rows], xs[columns])
