"""Finding the instances of tagged classes, with each class's settings chosen from the data."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from wsod_fss.models.layers.padded_features import compute_location_centers
from wsod_fss.models.task_modules.components import Components, find_components, split_components
from wsod_fss.models.task_modules.dense_targets import estimate_box_masks
from wsod_fss.models.task_modules.map_directions import (
    Images,
    TokenImage,
    compute_seed_directions,
    fit_discriminative_direction,
    fit_supervised_direction,
    refit_direction,
)
from wsod_fss.registry import MODELS


@dataclass(frozen=True)
class ClassLocalizer:
    """How one class's instances are found in an image that contains it.

    Attributes:
        sharp, broad: directions whose maps cover the most distinctive part, and all that stands
            out from the image's border. The class map is the maximum of those that are set.
        threshold: the map value that bounds an instance.
        splits: whether each peak of the map is an instance, instead of each component.
        typical_shape: the usual `measure_shape` of an instance; if set, a component that looks
            like several objects gets a low score.
        box_offsets: (4,), added to each xyxy box, as fractions of its width and height.
    """

    sharp: Tensor
    broad: Tensor | None = None
    threshold: float = 0.5
    splits: bool = False
    typical_shape: np.ndarray | None = None
    box_offsets: np.ndarray | None = None

    def compute_map(self, image: TokenImage) -> np.ndarray:
        """Return the (h, w) class map, in [0, 1]."""
        class_map = image.compute_map(self.sharp).clip(0)
        if self.broad is None:
            return class_map
        return np.maximum(0.9 * class_map, image.compute_map(self.broad, is_broad=True))

    def find_regions(self, image: TokenImage) -> Components:
        """Return the regions of the class map."""
        extract = split_components if self.splits else find_components
        return extract(self.compute_map(image), self.threshold, min_peak=0.6)

    def estimate_masks(self, image: TokenImage, boxes: Tensor) -> Tensor:
        """Return the (N, h, w) masks of annotated `boxes`; only a large class's follow its map."""
        is_large = self.typical_shape is not None
        class_map = torch.from_numpy(self.compute_map(image)) if is_large else None
        return estimate_box_masks(boxes, image.shape, class_map)

    def __call__(self, image: TokenImage) -> InstanceData:
        """Return `bboxes` in feature locations, `masks` (N, h, w) and `scores` in (0, 1]."""
        regions = self.find_regions(image)
        masks = regions.instance_map == np.arange(len(regions.boxes))[:, None, None]
        scores = regions.relative_mass**0.25
        if self.typical_shape is not None:
            for index, pair in enumerate(zip(masks, regions.boxes, strict=True)):
                widening, repetition = (measure_shape(image, *pair) - self.typical_shape).clip(0)
                scores[index] *= max(np.exp(-1.5 * widening**2 - 25 * repetition**2), 0.01)
        boxes = regions.boxes
        if self.box_offsets is not None:
            boxes = boxes + self.box_offsets * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
            boxes = boxes.clip(0, image.shape[::-1] * 2).astype(np.float32)
        arrays = {"bboxes": boxes, "masks": masks, "scores": scores}
        return InstanceData(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def measure_box_offsets(
    localizer: ClassLocalizer, images: Images, label: int, min_iou: float = 0.4
) -> np.ndarray:
    """Return the `box_offsets` that move the regions' boxes onto the annotated ones of `images`.

    A map omits the same parts of every object, such as legs, and annotators add their own margins.
    The median offset is shrunk toward zero, as there may be only a few boxes.
    """
    offsets = []
    for image in images:
        boxes = localizer.find_regions(image).boxes
        ious = box_iou(expected := image.get_boxes(label), torch.from_numpy(boxes))
        for row in (ious > min_iou).any(dim=1).nonzero()[:, 0]:
            box = boxes[ious[row].argmax()]
            offsets.append((expected[row].numpy() - box) / np.tile(box[2:] - box[:2], 2))
    return np.median(offsets or [np.zeros(4)], axis=0) * len(offsets) / (len(offsets) + 2)


def measure_shape(image: TokenImage, mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a region's log aspect ratio, and its repetition; both are high for a crowd.

    Repetition is a token's best similarity to a distant token, minus that to its neighbors.
    """
    inside, repetition = torch.from_numpy(mask).flatten(), -1.0
    if (count := int(inside.sum())) >= 16:
        unit = F.normalize(image.tokens[inside] - image.tokens[inside].mean(dim=0), dim=1)
        centers = compute_location_centers(*image.shape).flatten(0, 1)[inside]
        similarity, distances = unit @ unit.T, torch.cdist(centers, centers)
        is_neighbor = (distances > 0.5) & (distances < 1.5)
        near = similarity[is_neighbor].sum() / is_neighbor.sum().clamp(min=1)
        repetition = float((similarity * (distances > 0.5 * count**0.5)).amax(dim=1).mean() - near)
    return np.array([np.log((box[2] - box[0]) / (box[3] - box[1])), repetition])


@dataclass(frozen=True)
class MapStatistics:
    """A direction's maps on the positive images, thresholded at half of their peak.

    Attributes:
        area: the mean fraction of an image.
        contrast: the mean feature distance across the boundary, relative to the image's.
        unity, side, elongation: the medians of the largest component's fraction of the mass, of
            the root of its box's area in locations, and of the ratio of that box's sides.
    """

    area: float
    contrast: float
    unity: float
    side: float
    elongation: float

    @classmethod
    def measure(cls, direction: Tensor, images: Images, is_broad: bool) -> "MapStatistics":
        """Measure the maps of `TokenImage.compute_map`."""
        rows = []
        for image in images:
            class_map = image.compute_map(direction, is_broad)
            boxes, mass, _ = find_components(class_map, 0.5, min_mass=0, min_peak=0)
            if len(boxes):
                inside, (x1, y1, x2, y2) = class_map > 0.5, boxes[mass.argmax()]
                cut = np.concatenate([image.edges[k][np.diff(inside, axis=k)] for k in (0, 1)])
                short, long = sorted([x2 - x1, y2 - y1])
                contrast = cut.sum() / max(len(cut), 1)
                rows.append(
                    [inside.mean(), contrast, 1 / mass.sum(), (short * long) ** 0.5, long / short]
                )
        table = np.array(rows or [[0] * 5])
        return cls(*table[:, :2].mean(axis=0), *np.median(table[:, 2:], axis=0))


@MODELS.register_module()
@dataclass
class InstanceMiner:
    """Fits a `ClassLocalizer`. Annotated images select its settings; otherwise the maps do.

    From tags alone, a class is one of four kinds. Each has its threshold here:

    Attributes:
        large_threshold: the broad map is one large region with a clear boundary.
        texture_threshold: the broad map is large, and the sharp one is scattered specks.
        compact_threshold: the sharp map's regions are small and round; they are split at peaks.
        default_threshold: any other class, such as a thin one, on the sharp map.
        large_areas: a large class's broad map covers more than the first fraction of an image,
            and its boundary is clearer than the sharp map's unless it covers the second.
        max_compact_side, max_speck_side: in feature locations.
        min_relative_f1: a large class keeps these settings if they reach this fraction of the best
            F1, as a few annotated images cannot rank similar settings.
    """

    large_threshold: float = 0.54
    texture_threshold: float = 0.42
    compact_threshold: float = 0.57
    default_threshold: float = 0.4
    large_areas: tuple[float, float] = (0.085, 0.15)
    max_compact_side: float = 8.0
    max_speck_side: float = 4.0
    min_relative_f1: float = 0.6

    def fit_class(self, label: int, positives: Images, negatives: Images) -> ClassLocalizer:
        """Fit the class `label`, which all `positives` and no `negatives` contain."""
        broad_seed, sharp_seed = compute_seed_directions(positives, negatives)
        broad = refit_direction(broad_seed, positives, negatives, (0.4, 0.6), is_broad=True)
        broad = broad + 0.5 * broad_seed
        sharp = F.normalize(sharp_seed + 0.5 * broad_seed, dim=0)
        sharp = fit_discriminative_direction(sharp, positives, negatives)
        for _ in range(2):
            sharp = refit_direction(sharp, positives, negatives, (0.4, 0.65))
        localizer, is_large = self._select_by_maps(sharp, broad, positives)
        annotated = [image for image in positives if len(image.get_boxes(label))]
        if annotated:
            sharp = fit_supervised_direction(sharp, annotated, negatives, label)
            sharp = sharp + refit_direction(sharp, positives, negatives, (0.4, 0.65))
            default = localizer if is_large else None
            localizer = self._select_by_boxes(sharp, broad, annotated[:20], label, default)
            offsets = measure_box_offsets(localizer, annotated, label)
            localizer = replace(localizer, box_offsets=offsets)
        if not is_large or localizer.splits:
            return localizer
        shapes = [
            measure_shape(image, regions.instance_map == top, regions.boxes[top])
            for image, regions in zip(
                positives, map(localizer.find_regions, positives), strict=True
            )
            for top in regions.relative_mass.argsort()[-1:]
        ]
        return replace(
            localizer, typical_shape=np.quantile(shapes, 0.4, axis=0) if shapes else None
        )

    def _select_by_maps(
        self, sharp: Tensor, broad: Tensor, images: Images
    ) -> tuple[ClassLocalizer, bool]:
        """Return the localizer of the class's kind, and whether that is the large one."""
        part = MapStatistics.measure(sharp, images, is_broad=False)
        whole = MapStatistics.measure(broad, images, is_broad=True)
        if whole.area > 0.2 and part.side < self.max_speck_side and part.unity < 0.5:
            return ClassLocalizer(sharp, broad, self.texture_threshold), False
        # The broad map must contain the distinctive part, or it shows the background.
        agreement = np.mean(
            [x.compute_map(broad, True).flat[x.compute_map(sharp).argmax()] for x in images]
        )
        min_area = self.large_areas[int(whole.contrast <= part.contrast)]
        if whole.area > min_area and whole.unity > 0.8 and agreement > 0.5:
            return ClassLocalizer(sharp, broad, self.large_threshold), True
        if part.side < self.max_compact_side and part.elongation < 1.8:
            return ClassLocalizer(sharp, None, self.compact_threshold, splits=True), False
        return ClassLocalizer(sharp, None, self.default_threshold), False

    def _select_by_boxes(
        self,
        sharp: Tensor,
        broad: Tensor,
        images: Images,
        label: int,
        default: ClassLocalizer | None,
    ) -> ClassLocalizer:
        """Return the settings with the best soft F1 against the boxes, or else `default`."""

        def compute_f1(localizer: ClassLocalizer) -> float:
            total = 0.0
            for image in images:
                expected = image.get_boxes(label)
                boxes = torch.from_numpy(localizer.find_regions(image).boxes)
                ious = F.pad(box_iou(expected, boxes), (0, 1)).amax(dim=1).clamp(max=0.75)
                total += float(ious.square().sum()) / (len(expected) + len(boxes))
            return total

        variants = [(None, False), (None, True), (broad, False)]
        settings = product(variants, (0.2, 0.3, 0.4, 0.5, 0.6, 0.7))
        candidates = [
            ClassLocalizer(sharp, b, threshold, splits) for (b, splits), threshold in settings
        ]
        best = max(candidates, key=compute_f1)
        is_close = default and compute_f1(default) >= self.min_relative_f1 * compute_f1(best)
        return default if default and is_close else best
