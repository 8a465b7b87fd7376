import threading

import pytest
import torch

from wsod_fss.runtime.parallel import group_indices, parallel_map, run_on_all_ranks, split_batches


def test_parallel_map_is_lazy_and_ordered_and_restores_the_thread_count():
    thread_count, results = torch.get_num_threads(), parallel_map(lambda n: n * n, range(10**12))
    assert [next(results) for _ in range(50)] == [n * n for n in range(50)]
    results.close()
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("allocated_bytes", [0, 256])
def test_only_the_calling_thread_works_while_mps_is_in_use(allocated_bytes, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated_bytes)
    thread_ids = set(parallel_map(lambda _: threading.get_ident(), range(8)))
    assert (thread_ids == {threading.get_ident()}) == bool(allocated_bytes)


def test_a_rank_processes_only_its_shard(monkeypatch):
    monkeypatch.setattr("wsod_fss.runtime.parallel.get_dist_info", lambda: (1, 3))
    run_on_all_ranks((processed := set()).add, range(8), "Test")
    assert processed == {1, 4, 7}


def test_batches_and_groups():
    assert list(split_batches(iter(range(5)), 2)) == [[0, 1], [2, 3], [4]]
    assert group_indices("abac") == [[0, 2], [1], [3]]
