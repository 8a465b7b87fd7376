"""What was computed from recent input images, in memory."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FeatureMemory:
    """A thread-safe cache for `size` images, which evicts the least recently used."""

    def __init__(self, size: int) -> None:
        self.size, self._lock = size, threading.Lock()
        self._entries: OrderedDict[tuple, Any] = OrderedDict()

    def get_or_compute(self, images: Tensor, compute: Callable[[list[int]], list]) -> list:
        """Return each (3, H, W) image's entry. `compute` maps the new ones' indices to theirs."""
        pixels = images.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        keys = [(image.shape, hashlib.sha256(image).digest()) for image in pixels]
        with self._lock:
            found = {key: self._entries.pop(key) for key in keys if key in self._entries}
        if missing := [index for index, key in enumerate(keys) if key not in found]:
            found |= zip((keys[index] for index in missing), compute(missing), strict=True)
        with self._lock:
            self._entries.update(found)
            while len(self._entries) > self.size:
                self._entries.popitem(last=False)
        return [found[key] for key in keys]

    def extract(self, backbone: Callable[[Tensor], list[Tensor]], images: Tensor) -> list[Tensor]:
        """Return `backbone(images)`; it runs on those of the (B, 3, H, W) images that are new."""

        def compute_levels(indices: list[int]) -> list:
            return list(zip(*(level.split(1) for level in backbone(images[indices])), strict=True))

        entries = self.get_or_compute(images, compute_levels)
        return [torch.cat(level) for level in zip(*entries, strict=True)]
