"""Copy-paste images of crowds, whose separate boxes are known.

Class maps merge touching objects and enlarge small ones, so real images supervise neither case.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
import torch
from mmengine.structures import InstanceData

from wsod_fss.datasets.transforms.loading import TransformedImage
from wsod_fss.structures import PSEUDO_MASK_SIZE, compute_mask_box


class Canvas:
    """A background image onto which BGRA instance crops are pasted."""

    def __init__(self, background_image: np.ndarray) -> None:
        self.pixels, self.size = background_image.copy(), np.array(background_image.shape[1::-1])
        self.instance_map = np.full(background_image.shape[:2], -1, np.int16)
        self.labels: list[int] = []

    def paste(self, crop: np.ndarray, center: np.ndarray, label: int) -> None:
        """Alpha-blend `crop` at the xy position `center`."""
        corner = (center - np.divide(crop.shape[1::-1], 2)).astype(int)
        start, end = corner.clip(0, self.size), (corner + crop.shape[1::-1]).clip(0, self.size)
        if (end <= start).any():
            return
        (x1, y1), (x2, y2) = start - corner, end - corner
        part, region = crop[y1:y2, x1:x2], np.s_[start[1] : end[1], start[0] : end[0]]
        alpha = part[..., 3:] / np.float32(255)
        self.pixels[region] = (alpha * part[..., :3] + (1 - alpha) * self.pixels[region]).round()
        self.instance_map[region][part[..., 3] > 127] = len(self.labels)
        self.labels.append(label)

    def paste_row(
        self, crops: Sequence[np.ndarray], label: int, side: float, random: np.random.Generator
    ) -> None:
        """Paste a jittered row toward the center; each crop touches or overlaps the previous."""
        center, previous_width = self.size * random.uniform(0.1, 0.9, 2), 0
        direction = 1 if center[0] < self.size[0] / 2 else -1
        for crop in crops:
            scale = side * random.uniform(0.75, 1.25) / max(crop.shape[:2])
            height, width = (max(round(scale * length), 2) for length in crop.shape[:2])
            if previous_width:
                step = direction * random.uniform(0.55, 1.2) * (previous_width + width) / 2
                center = center + np.array([step, random.uniform(-0.35, 0.35) * height])
            resized = cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)
            self.paste(resized[:, :: random.choice([-1, 1])], center, label)
            previous_width = width

    def get_instances(self, min_visible: int) -> InstanceData:
        """Return the instances with over `min_visible` mask pixels; boxes are normalized."""
        size, nearest = (PSEUDO_MASK_SIZE,) * 2, cv2.INTER_NEAREST_EXACT
        instance_map = cv2.resize(self.instance_map, size, interpolation=nearest)
        masks = instance_map == np.arange(len(self.labels))[:, None, None]
        instances = InstanceData(
            bboxes=torch.tensor(list(map(compute_mask_box, masks))),
            labels=torch.tensor(self.labels),
            masks=torch.from_numpy(masks),
        )
        return instances[instances.masks.sum(dim=(1, 2)) > min_visible]


class CopyPasteGenerator:
    """Composes images from the best pseudo instances: rows of one class each, small ones on top.

    Args:
        load_instances: maps an index of `images` to its pseudo labels.
        min_area, top_ratio: the crops are the best `top_ratio` of each class's instances that cover
            `min_area` of their image. One score threshold would leave hard classes without any.
        size_range: an instance's long side, as a fraction of the image's.
    """

    def __init__(
        self,
        images: Sequence[TransformedImage],
        load_instances: Callable[[int], InstanceData],
        size_divisor: int,
        seed: int,
        num_rows: int = 5,
        min_area: float = 0.02,
        top_ratio: float = 1 / 3,
        size_range: tuple[float, float] = (0.05, 0.4),
        min_visible: int = 6,
    ) -> None:
        self.images, self.load_instances, self.seed = images, load_instances, seed
        self.num_rows, self.size_range, self.min_visible = num_rows, size_range, min_visible
        side = max(images[0].shape)
        self.shape = round(0.75 * side / size_divisor) * size_divisor, side
        self.get_crop = lru_cache(maxsize=1024)(self._extract_crop)
        ranked = defaultdict(list)
        for img_index, instances in enumerate(map(load_instances, range(len(images)))):
            is_large = instances.masks.float().mean(dim=(1, 2)) > min_area
            for index in is_large.nonzero()[:, 0].tolist():
                score, label = instances.scores[index].item(), int(instances.labels[index])
                ranked[label].append((score, img_index, index))
        self.pools = {
            label: [item[1:] for item in sorted(items)[int(len(items) * (1 - top_ratio)) :]]
            for label, items in ranked.items()
        }

    def _extract_crop(self, img_index: int, index: int) -> np.ndarray:
        pixels, mask = self.images[img_index].load(), self.load_instances(img_index).masks[index]
        alpha = cv2.resize(mask.numpy().astype(np.uint8) * 255, pixels.shape[1::-1])
        x, y, width, height = cv2.boundingRect(alpha)
        return np.dstack([pixels, alpha])[y : y + height, x : x + width].copy()

    def __call__(self, index: int) -> tuple[np.ndarray, InstanceData]:
        """Return the BGR image number `index`, and its instances."""
        random = np.random.default_rng([self.seed, index])
        background = self.images[int(random.integers(len(self.images)))]
        canvas = Canvas(replace(background, shape=self.shape).load())
        low, high = np.log(self.size_range)
        ratios = np.exp(random.uniform(low, high, self.num_rows))
        for ratio in sorted(ratios, reverse=True):
            label = int(random.choice(sorted(self.pools)))
            # Drawn from a small subset, so that some instances are pasted next to their copies.
            subset = random.choice(self.pools[label], 4)
            keys = random.choice(subset, random.integers(1, 6)).tolist()
            canvas.paste_row(
                [self.get_crop(*key) for key in keys], label, ratio * max(self.shape), random
            )
        return canvas.pixels, canvas.get_instances(self.min_visible)
