"""The results of the inferencers: NumPy arrays, in pixels of the upright image."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import atomic_path
from wsod_fss.images.decoding import ImageLike, describe_source, read_image
from wsod_fss.images.drawing import draw_boxes, draw_mask

PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
STRIP_HEIGHT = 64


def compute_label_map(score_maps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Label each pixel with its top class if that scores over 0.5: (classes, h, w) -> (H, W) uint8.

    0 is background and k is class k - 1. The maps are upsampled in strips, one class at a time,
    so that memory grows neither with the number of classes nor beyond the result.
    """
    labels = np.zeros(size, np.uint8)
    indices = np.flatnonzero(score_maps.max(axis=(1, 2)) > 0.5)
    last_row = score_maps.shape[1] - 1
    positions = ((np.arange(size[0]) + 0.5) * (last_row + 1) / size[0] - 0.5).clip(0, last_row)
    for start in range(0, size[0], STRIP_HEIGHT) if len(indices) else ():
        strip = labels[start : start + STRIP_HEIGHT]
        fractions, rows = np.modf(positions[start : start + STRIP_HEIGHT])
        weights, upper = fractions[:, None].astype(np.float32), rows.astype(int)
        lower, max_scores = np.minimum(upper + 1, last_row), np.full(strip.shape, 0.5, np.float32)
        for index in indices:
            blended = score_maps[index, upper] * (1 - weights) + score_maps[index, lower] * weights
            scores = _upsample(blended, (len(strip), size[1]))
            np.putmask(strip, scores > max_scores, int(index) + 1)
            np.maximum(max_scores, scores, out=max_scores)
    return labels


@dataclass
class Instances:
    """The separate objects of a `Segmentation`, by descending score. Their masks are disjoint."""

    size: tuple[int, int]
    """The image's (H, W)."""
    boxes: np.ndarray
    """(instances, 4) float32 xyxy, on whole pixels: the extent of each mask."""
    scores: np.ndarray
    """(instances,) in [0, 1]."""
    labels: np.ndarray
    """(instances,) 0-based class indices."""
    cropped_masks: list[np.ndarray]
    """Each instance's bool mask inside its box, (y2 - y1, x2 - x1)."""

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> np.ndarray:
        """(instances, H, W) bool. For a large image, use `cropped_masks`."""
        masks = np.zeros((len(self), *self.size), bool)
        for index, (x1, y1, x2, y2) in enumerate(self.boxes.astype(int)):
            masks[index, y1:y2, x1:x2] = self.cropped_masks[index]
        return masks


@dataclass
class Segmentation:
    """The few-shot segmentation of one image."""

    names: list[str]
    """The class names."""
    size: tuple[int, int]
    """The image's (H, W)."""
    presence: np.ndarray
    """(classes,): the probability that each class is in the image."""
    score_maps: np.ndarray
    """(classes, h, w) float32 in [0, 1], covering the image at the model's resolution."""
    source: Path | np.ndarray | None = field(default=None, repr=False, compare=False)
    """The image file or RGB array, for `plot` and `save`."""
    instances: Instances | None = field(default=None, repr=False)
    """The separate objects of `mask`, if the inferencer has `instances=True`."""

    @cached_property
    def mask(self) -> np.ndarray:
        """(H, W) uint8: 0 is background, k is `names[k - 1]`."""
        return compute_label_map(self.score_maps, self.size)

    @cached_property
    def scores(self) -> np.ndarray:
        """(classes, H, W) float32 in [0, 1]."""
        return np.stack([_upsample(score_map, self.size) for score_map in self.score_maps])

    def plot(self, image: ImageLike | None = None) -> np.ndarray:
        """Draw the masks on `image` (default: `source`), as a new (H, W, 3) uint8 RGB array."""
        return draw_mask(_read_background(self, image), self.mask)

    def save(self, path: str | os.PathLike, image: ImageLike | None = None) -> Path:
        """Write `plot(image)` to `path`, in the format of its extension, and return the path."""
        return _save_plot(self, Path(path), image)


@dataclass
class Detections:
    """The detected objects of one image."""

    names: list[str]
    """Every class name of the model; box i has class `names[labels[i]]`."""
    size: tuple[int, int]
    """The image's (H, W)."""
    boxes: np.ndarray
    """(boxes, 4) float32 xyxy, by descending score."""
    scores: np.ndarray
    """(boxes,) in [0, 1]."""
    labels: np.ndarray
    """(boxes,) 0-based class indices."""
    tag_scores: np.ndarray
    """(classes,): the probability that each class is in the image."""
    stage_maps: dict[str, np.ndarray] = field(default_factory=dict)
    """Each (classes, h, w) in [0, 1]: "location" and, with three stages, "segmentation"."""
    source: Path | np.ndarray | None = field(default=None, repr=False, compare=False)
    """The image file or RGB array, for `plot` and `save`."""

    @cached_property
    def mask(self) -> np.ndarray | None:
        """(H, W) uint8 from the segmentation stage: 0 is background, k is `names[k - 1]`."""
        if "segmentation" not in self.stage_maps:
            return None
        has_box = np.isin(np.arange(len(self.names)), self.labels)
        return compute_label_map(
            self.stage_maps["segmentation"] * has_box[:, None, None], self.size
        )

    def plot(self, image: ImageLike | None = None) -> np.ndarray:
        """Draw the boxes on `image` (default: `source`), as a new (H, W, 3) uint8 RGB array."""
        captions = [
            f"{self.names[label]} {score:.2f}"
            for label, score in zip(self.labels, self.scores, strict=True)
        ]
        return draw_boxes(_read_background(self, image), self.boxes, captions, self.labels)

    def save(self, path: str | os.PathLike, image: ImageLike | None = None) -> Path:
        """Write `plot(image)` to `path`, in the format of its extension, and return the path."""
        return _save_plot(self, Path(path), image)


def _upsample(score_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(score_map, size[::-1], interpolation=cv2.INTER_LINEAR)


def _read_background(result: Segmentation | Detections, image: ImageLike | None) -> np.ndarray:
    source = result.source if image is None else image
    if source is None:
        raise InputError("this result has no source image. Pass the `image` argument.")
    rgb = read_image(source)
    if rgb.shape[:2] != tuple(result.size):
        raise InputError(
            f"{describe_source(source)}: is {rgb.shape[1]} x {rgb.shape[0]} px, but the result is "
            f"{result.size[1]} x {result.size[0]} px. Pass the image that was predicted on."
        )
    return rgb


def _save_plot(result: Segmentation | Detections, path: Path, image: ImageLike | None) -> Path:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{path}: unsupported extension. Use one of {', '.join(PLOT_SUFFIXES)}.")
    for source in (result.source, image):
        is_file = isinstance(source, str | os.PathLike) and Path(source).exists()
        if is_file and path.exists() and path.samefile(source):  # type: ignore[arg-type]
            raise InputError(f"{path}: is the source image. Save the plot to another path.")
    overlay = Image.fromarray(result.plot(image))
    with atomic_path(path) as temporary_path:
        overlay.save(temporary_path)
    return path
