import random
from itertools import islice

import numpy as np
import pytest

from wsod_fss.datasets import ResumableSampler
from wsod_fss.datasets.samplers import seed_sample


class AlternatingDataset(list):
    """Odd indices are portrait images."""

    def get_data_info(self, index):
        return {"height": 2, "width": 1 if index % 2 else 3}


def take_keys(sampler, start, count):
    return list(islice(sampler.iterate_from(start), count))


def test_a_sampler_resumes_and_keeps_groups_together():
    sampler = ResumableSampler(AlternatingDataset(range(16)), seed=3, group_size=4)
    keys = take_keys(sampler, 0, 40)
    indices = np.array([key.sample_index for key in keys])
    assert sorted(indices[:16]) == sorted(indices[16:32]) == list(range(16))
    assert not np.ptp(indices.reshape(-1, 4) % 2, axis=1).any()
    assert take_keys(sampler, 20, 20) == keys[20:]
    assert len({key.seed for key in keys}) == 40


def test_set_epoch_selects_a_slice_of_the_endless_sequence():
    sampler = ResumableSampler(AlternatingDataset(range(10)), group_size=4)
    first = list(sampler)
    sampler.set_epoch(1)
    assert len(sampler) == 12 and set(first) == set(range(10))
    assert first + list(sampler) == [key.sample_index for key in take_keys(sampler, 0, 24)]
    assert first != list(sampler)
    assert list(ResumableSampler(range(10), seed=1)) != list(ResumableSampler(range(10), seed=2))


@pytest.mark.parametrize("start", [0, 6, 27])
def test_ranks_interleave_one_sequence(start, monkeypatch):
    expected = take_keys(ResumableSampler(range(10)), start, 24)
    for rank in range(3):
        monkeypatch.setattr("wsod_fss.datasets.samplers.get_dist_info", lambda r=rank: (r, 3))
        sampler = ResumableSampler(range(10))
        assert take_keys(sampler, start, 8) == expected[rank::3]
        assert len(list(sampler)) == len(sampler) == 4


def test_seeding_a_sample_restores_the_global_generators():
    with seed_sample(1):
        expected = np.random.rand(), random.random()
    with seed_sample(1):
        with seed_sample(2):
            assert (np.random.rand(), random.random()) != expected
        assert (np.random.rand(), random.random()) == expected
