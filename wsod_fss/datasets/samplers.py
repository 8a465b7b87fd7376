"""The order of training samples, and the random seed of each."""

import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from mmengine.dist import get_dist_info
from torch.utils.data import Dataset, Sampler

from wsod_fss.registry import DATA_SAMPLERS

SAMPLE_SEED: ContextVar[int | None] = ContextVar("sample_seed", default=None)
"""The seed of the sample that is being loaded, inside `seed_sample`."""


class SeededIndex(NamedTuple):
    """A dataset index, and the seed of everything random about that sample."""

    sample_index: int
    seed: int


def derive_seed(*values: int) -> int:
    """Hash integers into a 32-bit seed."""
    return int(np.random.SeedSequence(values).generate_state(1)[0])


@contextmanager
def seed_sample(seed: int) -> Iterator[None]:
    """Seed the global generators, which transforms draw from, and restore them afterwards."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    token = SAMPLE_SEED.set(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        SAMPLE_SEED.reset(token)


class SeededDataset(Dataset):
    """Adapts any dataset to `SeededIndex` keys."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: SeededIndex) -> Any:
        with seed_sample(key.seed):
            return self.dataset[key.sample_index]


@DATA_SAMPLERS.register_module()
class ResumableSampler(Sampler):
    """A shuffle whose n-th sample depends only on `seed` and n, not on workers, ranks or batches.

    Args:
        group_size: this many consecutive samples share an orientation, which reduces padding.
    """

    def __init__(self, dataset: Any, seed: int | None = 0, group_size: int = 1) -> None:
        self.seed, self.group_size, self.epoch = seed or 0, group_size, 0
        self.is_portrait = np.zeros(len(dataset), bool)
        if group_size > 1:
            infos = map(dataset.get_data_info, range(len(dataset)))
            self.is_portrait[:] = [info.get("height", 0) > info.get("width", 0) for info in infos]
        # Padded to whole groups, so that every epoch starts on a batch boundary.
        self.epoch_size = -(-len(dataset) // group_size) * group_size
        self.rank, self.world_size = get_dist_info()

    def __len__(self) -> int:
        return -(-self.epoch_size // self.world_size)

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch that iteration yields."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        keys = itertools.islice(self.iterate_from(self.epoch * self.epoch_size), len(self))
        return (key.sample_index for key in keys)

    def iterate_from(self, start: int) -> Iterator[SeededIndex]:
        """Yield this rank's samples endlessly, after all ranks have consumed `start`."""
        first_epoch, offset = divmod(start, self.epoch_size)
        keys = itertools.chain.from_iterable(map(self._shuffle, itertools.count(first_epoch)))
        return itertools.islice(keys, offset + self.rank, None, self.world_size)

    def _shuffle(self, epoch: int) -> Iterator[SeededIndex]:
        generator = np.random.default_rng([self.seed, epoch])
        order = np.resize(generator.permutation(len(self.is_portrait)), self.epoch_size)
        order = order[np.argsort(self.is_portrait[order], kind="stable")]
        order = generator.permutation(order.reshape(-1, self.group_size)).ravel()
        seeds = generator.integers(1 << 32, size=self.epoch_size)
        return map(SeededIndex, order.tolist(), seeds.tolist())
