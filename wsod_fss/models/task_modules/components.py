"""The connected components of a class map, and the pseudo instances that they define."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from mmengine.structures import InstanceData


class Components(NamedTuple):
    """The components of one map.

    Attributes:
        boxes: (N, 4) xyxy, in feature locations.
        relative_mass: (N,), each component's mass divided by the largest.
        instance_map: (h, w), the component index at each location, or -1.
    """

    boxes: np.ndarray
    relative_mass: np.ndarray
    instance_map: np.ndarray


def find_components(
    class_map: np.ndarray,
    threshold: float,
    min_mass: float = 0.05,
    min_peak: float = 0.75,
    upsampling: int = 4,
) -> Components:
    """Find the regions of a peak-normalized (h, w) map above `threshold`.

    `min_mass` and `min_peak` are relative to the map's largest. `upsampling` lets box edges fall
    between feature locations.
    """
    fine = cv2.resize(class_map, None, fx=upsampling, fy=upsampling)
    inside = fine > threshold
    count, regions, stats, _ = cv2.connectedComponentsWithStats(inside.view("u1"), connectivity=4)
    members, values = regions[inside], fine[inside]
    mass = np.bincount(members, values**2, count)
    has_peak = np.bincount(members[values >= min_peak * fine.max()], minlength=count) > 0
    kept = np.flatnonzero(has_peak & (mass >= min_mass * mass.max()))
    indices = np.full(count, -1)
    indices[kept] = np.arange(len(kept))
    corner, extent = stats[kept, :2], stats[kept, 2:4]
    centers = slice(upsampling // 2, None, upsampling)
    return Components(
        np.hstack([corner, corner + extent]).astype(np.float32) / upsampling,
        (mass[kept] / max(mass.max(), 1e-9)).astype(np.float32),
        indices[regions[centers, centers]],
    )


def extract_instances(maps: np.ndarray, labels: Sequence[int], threshold: float) -> InstanceData:
    """One instance per component of `maps[labels]`: `bboxes`, `labels`, disjoint `masks` (N, h, w).

    A location in components of several classes goes to the class with the higher map.
    """
    boxes, instance_labels = [np.zeros((0, 4), np.float32)], list[int]()
    instance_map, best = np.full(maps.shape[1:], -1), np.zeros(maps.shape[1:])
    for label in labels:
        components = find_components(maps[label], threshold)
        is_best = (components.instance_map >= 0) & (maps[label] > best)
        instance_map[is_best] = components.instance_map[is_best] + len(instance_labels)
        best[is_best] = maps[label][is_best]
        boxes.append(components.boxes)
        instance_labels += [label] * len(components.boxes)
    return InstanceData(
        bboxes=torch.from_numpy(np.concatenate(boxes)),
        labels=torch.tensor(instance_labels, dtype=torch.long),
        masks=torch.from_numpy(instance_map == np.arange(len(instance_labels))[:, None, None]),
    )


def split_components(
    class_map: np.ndarray,
    threshold: float,
    min_peak: float = 0.75,
    min_prominence: float = 0.1,
    upsampling: int = 4,
) -> Components:
    """Like `find_components`, with a region for each peak that has `min_prominence`.

    The watershed separates the peaks, and `threshold` is relative to each one's own height.
    """
    # Deferred: scikit-image imports SciPy, which inference does not need.
    from skimage.measure import regionprops
    from skimage.morphology import local_maxima, reconstruction
    from skimage.segmentation import relabel_sequential, watershed

    flattened = reconstruction(class_map - min_prominence, class_map)
    is_peak = local_maxima(flattened) & (flattened + min_prominence > min_peak * class_map.max())
    count, peaks = cv2.connectedComponents(is_peak.view("u1"))
    fine = cv2.resize(class_map, None, fx=upsampling, fy=upsampling)
    centers = slice(upsampling // 2, None, upsampling)
    markers = np.zeros(fine.shape, np.int32)
    markers[centers, centers] = peaks
    regions = watershed(-fine, markers, mask=fine > threshold * min_peak * fine.max())
    heights = np.zeros(count, np.float32)
    np.maximum.at(heights, regions.ravel(), fine.ravel())
    regions = relabel_sequential(regions * (fine > threshold * heights[regions]))[0]
    boxes = np.array([item.bbox for item in regionprops(regions)], np.float32).reshape(-1, 4)
    mass = np.bincount(regions.ravel(), fine.ravel() ** 2)[1:]
    return Components(
        boxes[:, [1, 0, 3, 2]] / upsampling,
        (mass / mass.max(initial=1e-9)).astype(np.float32),
        regions[centers, centers] - 1,
    )
