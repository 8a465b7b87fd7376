"""Distributing work over cores and ranks."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from mmengine.dist import barrier, get_dist_info, get_rank
from tqdm import tqdm

from wsod_fss.progress import create_progress_bar

# Each worker holds its own pixels and activations.
MAX_WORKERS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, lazy and ordered, with one item on each core."""
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        yield from map(function, items)  # PyTorch's MPS backend is not thread-safe.
        return
    num_cores = torch.get_num_threads()
    num_workers = min(num_cores, MAX_WORKERS)

    def run_item(item: Item) -> Result:
        torch.get_num_threads()  # Initializes this thread, which would later undo the next line.
        torch.set_num_threads(num_cores // num_workers)
        return function(item)

    pool = ThreadPoolExecutor(num_workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(run_item, item))
            if len(pending) > 2 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(num_cores)


def split_batches(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Lazily split `items` into lists of `batch_size`; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Group the indices of equal keys: "aba" gives [[0, 2], [1]]."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def track_progress(items: Iterable | None, title: str, total: int, initial: int = 0) -> tqdm:
    """Wrap `items` in a progress bar that only rank 0 shows."""
    return create_progress_bar(items, title, total, initial, get_rank() == 0)


def run_on_all_ranks(function: Callable[[Item], object], items: Sequence[Item], title: str) -> None:
    """Call `function` on every item, split among cores and ranks, and wait for all ranks."""
    rank, world_size = get_dist_info()
    shard = items[rank::world_size]
    deque(track_progress(parallel_map(function, shard), title, len(shard)), maxlen=0)
    barrier()
