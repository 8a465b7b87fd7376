"""Linear class maps, fitted without gradient descent on all of an image set's tokens.

A direction is a (D,) unit vector. Its map is the tokens' projection, minus the image's background
level and divided by the peak, so that no direction can score by recognizing the scene.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from wsod_fss.models.task_modules.dense_targets import estimate_box_masks


class TokenImage:
    """One image's whitened (h, w, D) tokens, on the CPU.

    Args:
        scales: (D,), which undo the whitening.
        annotations: all its `bboxes`, in feature locations, and `labels`; or None.
    """

    def __init__(
        self, tokens: Tensor, scales: Tensor, annotations: InstanceData | None = None
    ) -> None:
        self.shape = tokens.shape[0], tokens.shape[1]
        self.tokens, self.scales, self.annotations = tokens.flatten(0, 1), scales, annotations
        is_border = torch.ones(self.shape, dtype=torch.bool)
        is_border[1:-1, 1:-1] = False
        self.is_border, self.mean = is_border.flatten(), self.tokens.mean(dim=0)

    @cached_property
    def contrasts(self) -> Tensor:
        """(2, D): the tokens unlike the border minus it, and the outliers minus the mean."""
        unit = F.normalize(self.tokens * self.scales, dim=1)
        count = max(int(self.is_border.sum()) // 12, 1)
        saliency = (1 - (unit @ unit[self.is_border].T).topk(count).values.mean(dim=1)).relu()
        distances = (self.tokens - self.mean).norm(dim=1)
        weights = torch.stack(
            [saliency**4, (distances / (distances.max() + 1e-9)) ** 8 * saliency**2]
        )
        means = F.normalize(weights + 1e-12, p=1, dim=1) @ self.tokens
        return means - torch.stack([self.tokens[self.is_border].mean(dim=0), self.mean])

    @cached_property
    def edges(self) -> tuple[np.ndarray, ...]:
        """The cosine distances of vertical and of horizontal neighbors, relative to their mean."""
        unit = F.normalize(self.tokens * self.scales, dim=1).unflatten(0, self.shape)
        distances = [unit.diff(dim=axis).square().sum(dim=2).numpy() for axis in (0, 1)]
        return tuple(x / (np.mean([x.mean() for x in distances]) + 1e-9) for x in distances)

    def get_boxes(self, label: int) -> Tensor:
        """Return the (N, 4) annotated boxes of a class; none if the image is not annotated."""
        if self.annotations is None:
            return torch.zeros(0, 4)
        return self.annotations.bboxes[self.annotations.labels == label]

    def compute_map(self, direction: Tensor, is_broad: bool = False) -> np.ndarray:
        """(h, w), at most 1. 0 is the median of the image or, if `is_broad`, of its border."""
        scores = self.tokens @ direction
        scores = scores - (scores[self.is_border] if is_broad else scores).median()
        return (scores / scores.max().clamp(min=1e-9)).view(self.shape).numpy()

    def select_top(self, direction: Tensor, ratio: float = 0.01) -> Tensor:
        """Return the `ratio` of the tokens that score highest, and at least 3."""
        count = max(round(ratio * len(self.tokens)), 3)
        return self.tokens[(self.tokens @ direction).topk(count).indices]


Images = Sequence[TokenImage]


def compute_seed_directions(positives: Images, negatives: Images) -> Tensor:
    """(2, D): how the `contrasts` of the positive images differ from those of the negative ones."""
    difference = torch.stack([image.contrasts for image in positives]).mean(dim=0)
    if negatives:
        difference -= torch.stack([image.contrasts for image in negatives]).mean(dim=0)
    return F.normalize(difference, dim=1)


def fit_discriminative_direction(
    direction: Tensor, positives: Images, negatives: Images, rounds: int = 5, l2: float = 0.05
) -> Tensor:
    """Multiple instance learning by alternation, starting from `direction`.

    Logistic regression separates the top tokens of each positive image from that image's mean,
    and from the top tokens of the negative images.
    """
    for _ in range(rounds):
        groups = [
            [x.select_top(direction).mean(dim=0) for x in images]
            for images in (positives, negatives)
        ]
        groups.append([image.mean for image in positives])
        vectors = F.pad(
            torch.stack([vector for group in groups for vector in group]), (0, 1), value=1
        )
        weights = torch.tensor([1 / (3 * len(group)) for group in groups for _ in group])
        targets = (torch.arange(len(vectors)) < len(positives)).float()
        solution, penalty = (
            torch.zeros(vectors.shape[1]),
            F.pad(torch.full_like(direction, l2), (0, 1), value=1e-4),
        )
        for _ in range(4):  # Newton's method.
            scores = (vectors @ solution).sigmoid()
            hessian = (vectors.T * weights * scores * (1 - scores)) @ vectors + penalty.diag()
            gradient = (weights * (scores - targets)) @ vectors + penalty * solution
            solution = solution - torch.linalg.solve(hessian, gradient)
        direction = F.normalize(direction + F.normalize(solution[:-1], dim=0), dim=0)
    return direction


def refit_direction(
    direction: Tensor,
    positives: Images,
    negatives: Images,
    thresholds: tuple[float, float],
    is_broad: bool = False,
) -> Tensor:
    """Separate the tokens above the map's upper threshold from those below its lower one."""
    foreground, background = [], []
    for image in positives:
        class_map = torch.from_numpy(image.compute_map(direction, is_broad)).flatten()
        is_background = (class_map < thresholds[0]).float()
        foreground.append((class_map > thresholds[1]).float())
        background.append(
            F.normalize(is_background, p=1, dim=0)
            + is_broad * image.is_border / image.is_border.sum()
        )
    hard = _sample_hard_negatives(direction, negatives, 1.0 if is_broad else 0.25)
    others = torch.cat([_sample_tokens(positives, background, 1500), hard])
    return _solve_ridge(
        _sample_tokens(positives, foreground, 1000), others, 0.3 if is_broad else 0.15
    )


def fit_supervised_direction(
    direction: Tensor, annotated: Images, negatives: Images, label: int
) -> Tensor:
    """Separate the tokens in the boxes of class `label` from those outside, twice."""
    foreground, background = [], []
    for image in annotated:
        boxes = image.get_boxes(label)
        masks = estimate_box_masks(boxes, image.shape).flatten(1)
        foreground.append((masks / masks.sum(dim=1, keepdim=True) ** 0.6).sum(dim=0))
        is_outside = torch.ones(image.shape)
        for x1, y1, x2, y2 in boxes.round().int().tolist():
            is_outside[y1:y2, x1:x2] = 0
        background.append(is_outside.flatten())
    for _ in range(2):
        scores = [image.tokens @ direction for image in annotated]
        hard = [
            mask * (x / (x.std() + 1e-9)).softmax(0)
            for mask, x in zip(background, scores, strict=True)
        ]
        others = [_sample_tokens(annotated, background, 1000), _sample_tokens(annotated, hard, 700)]
        others.append(_sample_hard_negatives(direction, negatives, 0.5)[:700])
        direction = _solve_ridge(
            _sample_tokens(annotated, foreground, 1000), torch.cat(others), 0.15
        )
    return direction


def _sample_tokens(images: Images, weights: Sequence[Tensor], count: int) -> Tensor:
    """Draw about `count` tokens, equally many from each image that has any weight."""
    count = -(-count // len(images))
    pairs = zip(images, weights, strict=True)
    parts = [image.tokens[row.multinomial(count, True)] for image, row in pairs if row.any()]
    return torch.cat([images[0].tokens[:0], *parts])


def _sample_hard_negatives(direction: Tensor, images: Images, image_ratio: float) -> Tensor:
    """Draw 1,000 top tokens from the `image_ratio` of the images that score highest."""
    if not images:
        return torch.zeros(0, len(direction))
    tops = sorted(
        (x.select_top(direction) for x in images), key=lambda top: -float(top[0] @ direction)
    )
    tokens = torch.cat(tops[: max(round(image_ratio * len(tops)), 8)])
    return tokens[torch.randint(len(tokens), (1000,))]


def _solve_ridge(foreground: Tensor, background: Tensor, l2: float) -> Tensor:
    tokens = torch.cat([foreground, background])
    tokens = tokens - tokens.mean(dim=0)
    covariance = tokens.T @ tokens / max(len(tokens), 1) + l2 * torch.eye(tokens.shape[1])
    return F.normalize(torch.linalg.solve(covariance, tokens[: len(foreground)].sum(dim=0)), dim=0)
