"""Estimating `PatchStatistics` before training."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod_fss.models.layers.resizing import compute_coverage
from wsod_fss.models.layers.tokens import PatchStatistics, stack_levels
from wsod_fss.runtime.parallel import track_progress


def sample_regions(tokens: Tensor, count: int) -> Tensor:
    """(N, D) -> (count, D): evenly spaced tokens, each averaged with those similar to it."""
    anchors = tokens[torch.linspace(0, len(tokens) - 1, count).long()]
    return F.normalize((10 * anchors @ tokens.mT).softmax(dim=1) @ tokens, dim=1)


def compute_neighbor_differences(regions: Sequence[Tensor], min_similarity: float) -> Tensor:
    """Each image's regions minus their nearest neighbors in other images; this needs no labels."""
    bank, differences = torch.cat(list(regions)), []
    for index, queries in enumerate(regions):
        similarity = queries @ bank.mT
        similarity[:, index * len(queries) : (index + 1) * len(queries)] = -1
        best, nearest = similarity.max(dim=1)
        differences.append((queries - bank[nearest])[best > min_similarity])
    return torch.cat(differences)


def compute_whitening(differences: Sequence[Tensor], shrinkage: float) -> Tensor:
    """(D, D): shrinks the directions of these (pairs, D) differences; each set has equal weight."""
    scatter = torch.stack([item.mT @ item / (item.square().sum() + 1e-9) for item in differences])
    variances, axes = torch.linalg.eigh(scatter.mean(dim=0).cpu())  # MPS has no eigh.
    return axes * (len(axes) * variances.clamp(min=0) + shrinkage).rsqrt() @ axes.mT


@torch.no_grad()
def calibrate_statistics(
    statistics: PatchStatistics,
    load_episode: Callable[[int], tuple],
    dataset_size: int,
    num_episodes: int = 800,
    num_mean_episodes: int = 128,
    regions_per_image: int = 32,
    min_similarity: float = 0.5,
    shrinkage: float = 0.4,
) -> None:
    """Set `statistics` from the first training episodes, so that every rank gets the same.

    Args:
        load_episode: maps an index to the query's features, the first shot and the data sample.
        min_similarity: regions of two images that are this similar count as one class.
        shrinkage: added to the scatter's eigenvalues, relative to their mean.
    """
    count = min(dataset_size, num_episodes)

    def pool_foreground(levels: list[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        tokens = statistics.center(stack_levels(levels)[0])[-1].float()
        weights = compute_coverage(mask.to(tokens.device), levels[0].shape[2:]).flatten() ** 3
        return tokens, weights @ tokens / weights.sum()

    queries = (load_episode(index)[0] for index in range(min(count, num_mean_episodes)))
    means = [stack_levels(query.levels)[0].float().mean(1, True) for query in queries]
    statistics.mean.copy_(torch.stack(means).mean(dim=0))

    moment, regions, pairs = torch.zeros_like(statistics.moment), {}, []
    for query, shot, sample in track_progress(
        map(load_episode, range(count)), "Calibrating", count
    ):
        tokens, foreground = pool_foreground(query.levels, sample.gt_sem_seg.data[None])
        pairs.append(foreground - pool_foreground(shot.features.levels, shot.mask)[1])
        if sample.img_path not in regions:
            regions[sample.img_path] = sample_regions(tokens, regions_per_image)
            moment += tokens.mT @ tokens / len(tokens)
    # A query without the class has a NaN foreground mean, and contributes nothing.
    labeled = torch.stack(pairs).nan_to_num()
    unlabeled = compute_neighbor_differences(list(regions.values()), min_similarity)
    statistics.moment.copy_(moment / len(regions))
    statistics.whitening.copy_(compute_whitening([labeled, unlabeled], shrinkage))
    statistics.num_samples.fill_(count)
