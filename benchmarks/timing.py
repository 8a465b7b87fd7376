"""Timing in this process."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch


def measure_seconds(function: Callable[[], Any], repeats: int = 5, warm_up: bool = True) -> float:
    """Return the median time of `repeats` calls."""
    times = []
    for _ in range(repeats + warm_up):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def measure_seconds_per_image(function: Callable[[Path], Any], images: Sequence[Path]) -> float:
    """Return the mean, as images differ in the work that they need."""
    function(images[0])
    return measure_seconds(lambda: list(map(function, images)), 1, warm_up=False) / len(images)
