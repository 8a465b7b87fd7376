"""Merging the detections of an image and of its tiles."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torchvision.ops import batched_nms

from wsod_fss.images.tiling import Tile
from wsod_fss.results import Detections

TileResults = Sequence[tuple[Tile, Detections]]
MAX_MAP_SIDE = 1024


def merge_tiles(
    whole: Detections,
    levels: Sequence[TileResults],
    overlap_ratio: float,
    nms_iou: float = 0.45,
    margin_ratio: float = 0.015,
) -> Detections:
    """Combine the `whole` image's result with those of its tile `levels`, finest first.

    A box within `margin_ratio` of an inner tile edge is truncated, and is dropped. An object that
    is smaller than the tiles' overlap is complete in some tile, so the next level contributes only
    boxes of about that size or more.
    """
    limits = np.array(whole.size[::-1] * 2) * [0, 0, 1, 1]
    parts, min_side = [], 0.0
    for level in [*levels, [(Tile(*limits.tolist()), whole)]]:
        side = max(level[0][1].size)
        for tile, result in level:
            boxes = result.boxes + np.array(tile[:2] * 2, np.float32)
            is_truncated = (np.abs(boxes - tile) < margin_ratio * side) & (tile != limits)
            kept = ~is_truncated.any(1) & ((boxes[:, 2:] - boxes[:, :2]).max(1) >= min_side)
            parts.append((boxes[kept], result.scores[kept], result.labels[kept]))
        min_side = (overlap_ratio - 4 * margin_ratio) * side
    boxes, scores, labels = map(np.concatenate, zip(*parts, strict=True))
    order = batched_nms(*map(torch.from_numpy, (boxes, scores, labels)), nms_iou).numpy()
    results = [whole, *(result for level in levels for _, result in level)]
    return replace(
        whole,
        boxes=boxes[order],
        scores=scores[order],
        labels=labels[order],
        tag_scores=np.max([result.tag_scores for result in results], axis=0),
        stage_maps={name: _merge_maps(whole, levels[0], name) for name in whole.stage_maps},
    )


def _merge_maps(whole: Detections, tiles: TileResults, name: str) -> np.ndarray:
    """Return the (classes, h, w) maximum of the tiles' maps of the stage `name`."""
    first = tiles[0][1]
    scale = max(first.stage_maps[name].shape[1:]) / max(first.size)
    scale = min(scale, MAX_MAP_SIDE / max(whole.size))
    merged = np.zeros(
        (len(whole.names), *np.ceil(np.multiply(whole.size, scale)).astype(int)), "f4"
    )
    scales = np.divide(merged.shape[1:], whole.size)[::-1]
    for tile, result in tiles:
        (x1, y1), (x2, y2) = np.floor(tile[:2] * scales), np.ceil(tile[2:] * scales)
        regions = merged[:, int(y1) : int(y2), int(x1) : int(x2)]
        for region, class_map in zip(regions, result.stage_maps[name], strict=True):
            np.maximum(region, cv2.resize(class_map, region.shape[::-1]), out=region)
    return merged
