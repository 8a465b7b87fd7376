"""A kernel ridge regression from a patch's tokens to its mask, fitted on the support alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.layers.tokens import stack_levels
from wsod_fss.models.segmentors.structures import FeatureBatch, Shot
from wsod_fss.registry import MODELS


class ProbeWeights(NamedTuple):
    """A fitted probe: token `mean` (L, 1, D), `anchors` (M, L * D), `coefficients` (M, S²)."""

    mean: Tensor
    anchors: Tensor
    coefficients: Tensor


@MODELS.register_module()
@dataclass
class KernelProbe:
    """Predicts the foreground fraction of each of a patch's `subdivisions`² cells.

    The kernel decays with distance, so a patch unlike any in the support scores 0. All methods
    compute in fp32, and take views with a batch size of 1.

    Attributes:
        levels: the backbone levels that it reads. Early ones locate boundaries inside a patch.
        sharpness: the kernel is exp(sharpness * (cosine similarity - 1)).
        samples: the most foreground, hard background and other background patches in the fit.
        min_coverage: a patch with a larger foreground fraction is sampled as foreground.
        position_rank: the dimensions of each level that are removed as positional.
        exemplar_weights: of each of `levels`, in the search for an exemplar's other instances.
    """

    levels: Sequence[int] = (0, 1, 2, 4)
    subdivisions: int = 4
    sharpness: float = 2.0
    ridge: float = 0.3
    samples: tuple[int, int, int] = (400, 250, 400)
    min_coverage: float = 0.1
    position_rank: int = 32
    exemplar_weights: Sequence[float] = (1, 1, 1, 3)
    _position_basis: Tensor | None = field(default=None, init=False, repr=False)

    def prepare(self, model: Any, grid_size: int = 24) -> None:
        """Find the directions in which tokens encode their position, once, before any other call.

        They are the principal components of a featureless image's tokens. Without their removal,
        one shot teaches where the object was.
        """
        if self._position_basis is None:
            side = grid_size * model.backbone.size_divisor
            noise = np.random.default_rng(0).normal(128, 8, (side, side, 3)).astype(np.uint8)
            levels = model.backbone(model.data_preprocessor.stack_images([noise]))
            pooled = [F.avg_pool2d(levels[index].float(), 2) for index in self.levels]
            tokens = stack_levels(pooled)[0].cpu()
            axes = torch.linalg.svd(tokens - tokens.mean(1, True), full_matrices=False).Vh
            self._position_basis = axes[:, : min(self.position_rank, axes.shape[2] // 4)]

    def _stack_tokens(self, features: FeatureBatch) -> Tensor:
        return stack_levels([features.levels[index] for index in self.levels])[0].float()

    def embed(self, features: FeatureBatch, mean: Tensor | None = None) -> Tensor:
        """Return (N, L * D) unit vectors, centered on `mean` or else on the image's own mean."""
        tokens = self._stack_tokens(features)
        assert self._position_basis is not None
        basis = self._position_basis.to(tokens.device)
        tokens -= tokens.mean(1, True) if mean is None else mean
        tokens = F.normalize(tokens.baddbmm_(tokens @ basis.mT, basis, alpha=-1), dim=2)
        return tokens.transpose(0, 1).flatten(1) / len(tokens) ** 0.5

    def _compute_kernel(self, anchors: Tensor, tokens: Tensor) -> Tensor:
        return (anchors @ tokens.mT).sub_(1).mul_(self.sharpness).exp_()

    def _compute_targets(self, view: Shot) -> Tensor:
        """(N, S²) foreground fractions; NaN in a patch that is mostly ignored."""
        grid = view.features.levels[0].shape[2:]
        fine = compute_coverage(view.mask, [side * self.subdivisions for side in grid])
        is_ignored = compute_coverage(view.mask, grid, IGNORE_INDEX) > 0.5
        targets = F.pixel_unshuffle(fine, self.subdivisions).masked_fill(is_ignored, torch.nan)
        return targets[0].flatten(1).mT

    def _sample_patches(self, coverage: Tensor, similarity: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def sample(indices: Tensor, count: int) -> Tensor:
            return indices[torch.randperm(len(indices), generator=generator)[:count]]

        foreground_count, hard_count, other_count = self.samples
        foreground = (coverage > self.min_coverage).nonzero()[:, 0]
        background = (coverage <= self.min_coverage).nonzero()[:, 0]
        ranked = background[similarity[background].argsort(descending=True)]
        foreground = sample(foreground, foreground_count)
        return torch.cat(
            [foreground, ranked[:hard_count], sample(ranked[hard_count:], other_count)]
        )

    def fit(self, views: Sequence[Shot], folds: Sequence[int]) -> dict[int, ProbeWeights]:
        """Return the weights without each fold's views. Those of fold -1 use all views."""
        with torch.autocast(views[0].mask.device.type, enabled=False):
            means = [self._stack_tokens(view.features).mean(1, True) for view in views]
            mean = torch.stack(means).mean(0)
            tokens = torch.cat([self.embed(view.features, mean) for view in views])
            targets = torch.cat(list(map(self._compute_targets, views)))
            coverage = targets.mean(dim=1)
            indices = self._sample_patches(coverage, tokens @ (coverage.nan_to_num() @ tokens))
            anchors, targets = tokens[indices], targets[indices].cpu()
            gram = self._compute_kernel(anchors, anchors).cpu()  # MPS has no Cholesky solver.
            gram.diagonal().add_(self.ridge)
            anchor_folds = torch.tensor(folds)[indices.cpu() // (len(tokens) // len(views))]

            def solve(kept: Tensor) -> ProbeWeights:
                factor = torch.linalg.cholesky(gram[kept][:, kept])
                coefficients = torch.zeros_like(targets)
                coefficients[kept] = torch.cholesky_solve(targets[kept], factor)
                return ProbeWeights(mean, anchors, coefficients.to(anchors.device))

            return {fold: solve((anchor_folds != fold) | (fold < 0)) for fold in {-1, *folds}}

    def predict(self, weights: ProbeWeights, features: FeatureBatch) -> Tensor:
        """Return one image's (1, 1, S * h, S * w) scores: about 0 on background, up to about 1."""
        with torch.autocast(weights.mean.device.type, enabled=False):
            kernel = self._compute_kernel(weights.anchors, self.embed(features, weights.mean))
            cells = (weights.coefficients.mT @ kernel).unflatten(1, features.levels[0].shape[2:])
            scores = F.pixel_shuffle(cells[None], self.subdivisions)
            return (scores + F.avg_pool2d(scores, 3, 1, 1, count_include_pad=False)) / 2

    def compute_peak(self, scores: Tensor, region: Tensor | None = None) -> Tensor:
        """The highest mean score of a patch, among those that touch the bool `region`."""
        patches = F.avg_pool2d(scores, self.subdivisions)
        if region is not None:
            patches = patches * (compute_coverage(region, patches.shape[2:]) > 0)
        return patches.amax()

    def ignore_similar_patches(self, view: Shot, quantile: float = 0.25) -> Shot:
        """Ignore the background that resembles the foreground, as it may be further instances.

        The limit is halfway between the foreground's mean similarity and the image's `quantile`.
        """
        grid = view.features.levels[0].shape[2:]
        with torch.autocast(view.mask.device.type, enabled=False):
            tokens, weights = self.embed(view.features), compute_coverage(view.mask, grid).flatten()
            weights = weights**3 / (weights**3).sum()
            prototypes = (weights @ tokens).view(len(self.levels), -1)
            similarity = (
                tokens @ (prototypes * tokens.new_tensor(self.exemplar_weights)[:, None]).flatten()
            )
            limit = (weights @ similarity + similarity.quantile(quantile)) / 2
        is_exemplar = compute_coverage(view.mask, grid) > 0
        is_similar = (similarity > limit).view_as(is_exemplar) & ~is_exemplar
        # An instance's rim is less similar than its center. The exemplar's own rim is known.
        is_rim = _dilate(is_similar) & ~_dilate(is_exemplar)
        is_open = F.interpolate((is_similar | is_rim).float(), view.mask.shape[2:]) > 0
        return view._replace(mask=view.mask.masked_fill(is_open & (view.mask == 0), IGNORE_INDEX))


def _dilate(mask: Tensor) -> Tensor:
    return F.max_pool2d(mask.float(), 3, 1, 1) > 0
