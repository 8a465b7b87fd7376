"""Selective Search and EdgeBoxes, computed on first use and cached."""

import ctypes
import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.dist import barrier, get_dist_info
from torch.utils.data import DataLoader

from wsod_fss.compat import require_ximgproc
from wsod_fss.errors import InputError
from wsod_fss.fileio.cache import ArrayCache, get_cache_directory
from wsod_fss.fileio.hashing import hash_file_cached
from wsod_fss.images.decoding import read_reduced_image
from wsod_fss.proposals.base import ProposalSource
from wsod_fss.registry import TASK_UTILS
from wsod_fss.runtime.parallel import track_progress

# OpenCV ranks Selective Search regions with the C library's process-wide generator.
_C_RANDOM_LOCK = threading.Lock()


class CachedProposals(ProposalSource):
    """Searches the image at a long side of at most `size`."""

    def __init__(self, size: int, max_boxes: int, **settings: Any) -> None:
        self.size, self.max_boxes = size, max_boxes
        key = [type(self).__name__, size, max_boxes, settings]
        self.cache = ArrayCache(get_cache_directory("proposals", key))

    @abstractmethod
    def search(self, rgb: np.ndarray) -> np.ndarray:
        """Return (N, 4) xywh in pixels, best first."""

    def prepare(self, images: Sequence[Path]) -> None:
        """Fill the cache, with a process on each core of each rank."""
        rank, world_size = get_dist_info()
        shard: Any = [p for p in images[rank::world_size] if hash_file_cached(p) not in self.cache]
        num_workers = min(torch.get_num_threads(), len(shard) // 8)
        num_workers = num_workers if num_workers > 1 else 0
        options: dict = {"collate_fn": self, "generator": torch.Generator()}
        loader = DataLoader(shard, batch_size=None, num_workers=num_workers, **options)
        for _ in track_progress(loader, type(self).__name__, len(shard)):
            pass
        barrier()

    def __call__(self, image: Path | np.ndarray) -> np.ndarray:
        if not isinstance(image, Path):
            return self._compute(image)
        key = hash_file_cached(image)
        if (entry := self.cache.get(key)) is None:
            entry = {"boxes": self._compute(image)}
            self.cache.put(key, entry)
        return entry["boxes"]

    def _compute(self, image: Path | np.ndarray) -> np.ndarray:
        rgb, _ = read_reduced_image(image, self.size)
        scale = min(self.size / max(rgb.shape[:2]), 1)
        size = [max(round(side * scale), 8) for side in rgb.shape[1::-1]]
        xywh = self.search(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA))[: self.max_boxes]
        boxes = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]) / (size * 2)
        return (boxes.clip(0, 1) if len(boxes) else np.array([[0, 0, 1, 1]])).astype(np.float32)


@TASK_UTILS.register_module()
class SelectiveSearch(CachedProposals):
    """Selective Search (Uijlings et al., 2013), through OpenCV.

    Args:
        mode: "quality", "fast", or "single" for one fine segmentation.
        order: which `max_boxes` to keep. "rank" orders the regions by their level in the hierarchy
            times a seeded random number, highest first; "area" keeps the largest.
    """

    def __init__(
        self, mode: str = "fast", size: int = 500, max_boxes: int = 2000, order: str = "rank"
    ) -> None:
        if order not in ("rank", "area"):
            raise InputError(f'Selective Search has no order "{order}". Use rank or area.')
        if mode not in ("quality", "fast", "single"):
            raise InputError(f'Selective Search has no mode "{mode}". Use quality, fast or single.')
        super().__init__(size, max_boxes, mode=mode, ranking=order)
        self.mode, self.order = mode, order

    def search(self, rgb: np.ndarray) -> np.ndarray:
        search = require_ximgproc().segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        if self.mode == "single":
            search.switchToSingleStrategy(50)
        else:
            getattr(search, f"switchToSelectiveSearch{self.mode.title()}")()
        with _C_RANDOM_LOCK:
            ctypes.CDLL("ucrtbase" if os.name == "nt" else None).srand(0)
            boxes = np.reshape(search.process(), (-1, 4))
        if self.order == "rank":
            # The paper ranks from the top of the hierarchy; OpenCV counts levels from the bottom.
            return boxes[::-1]
        boxes = np.unique(boxes, axis=0)
        return boxes[np.argsort(-boxes[:, 2:].prod(axis=1), kind="stable")]


@TASK_UTILS.register_module()
class EdgeBoxes(CachedProposals):
    """`edge_model` is a structured-edge model file. Without one, color gradients are the edges."""

    def __init__(
        self, edge_model: str | None = None, size: int = 500, max_boxes: int = 2000
    ) -> None:
        if edge_model and not Path(edge_model).is_file():
            raise InputError(f"{edge_model}: no such edge model. Correct edge_model, or set None.")
        super().__init__(
            size, max_boxes, edge_model=edge_model and hash_file_cached(Path(edge_model))
        )
        self.edge_model = edge_model

    def search(self, rgb: np.ndarray) -> np.ndarray:
        ximgproc, image = require_ximgproc(), rgb.astype(np.float32) / 255
        if self.edge_model:
            detector = load_edge_detector(self.edge_model, hash_file_cached(Path(self.edge_model)))
            edges = detector.detectEdges(image)
            angles = detector.computeOrientation(edges)
            edges = detector.edgesNms(edges, angles)
        else:
            edges, angles = compute_gradient_edges(image)
        boxes, _ = ximgproc.createEdgeBoxes(maxBoxes=self.max_boxes).getBoundingBoxes(edges, angles)
        return np.reshape(boxes, (-1, 4))


@lru_cache(maxsize=1)
def load_edge_detector(path: str, content: str) -> Any:
    """Loading is slower than one search. `content`, the file's hash, is part of the key."""
    try:
        return require_ximgproc().createStructuredEdgeDetection(path)
    except cv2.error:
        raise InputError(f"{path}: not a structured-edge model. Use a model.yml.gz.") from None


def compute_gradient_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thin edges in [0, 1], and the angles of their normals in [0, pi)."""
    smooth = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2Lab), (0, 0), 1.5)
    dx, dy = (cv2.Sobel(smooth, cv2.CV_32F, *order) for order in [(1, 0), (0, 1)])
    strongest = np.hypot(dx, dy).argmax(axis=2)[..., None]
    dx, dy = (np.take_along_axis(part, strongest, 2)[..., 0] for part in (dx, dy))
    thin = cv2.Canny((8 * dx).astype(np.int16), (8 * dy).astype(np.int16), 30, 60, L2gradient=True)
    return np.tanh(np.hypot(dx, dy) / 40) * (thin > 0), np.arctan2(dy, dx) % np.float32(np.pi)
