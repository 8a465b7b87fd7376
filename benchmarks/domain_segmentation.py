"""The few-shot rows of `domains.py`. Supports always come from the training split."""

import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from domain_datasets import Sample
from pycocotools import mask as coco_mask

from wsod_fss.images.decoding import read_image, read_image_size

MOSAIC_GRID, MOSAIC_CELL = 4, (900, 700)


def _select_samples(samples: Sequence[Sample], name: str, is_present: bool = True) -> list[Sample]:
    return [sample for sample in samples if bool(len(sample.get_boxes(name))) == is_present]


def _set_support(segmentor: Any, samples: Sequence[Sample], name: str) -> None:
    segmentor.set_support([(sample.path, sample.load_mask(name), name) for sample in samples])


def _count_overlap(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.array([(expected & (predicted > 0)).sum(), (expected | (predicted > 0)).sum()])


def measure_few_shot(
    segmentor: Any,
    train: Sequence[Sample],
    test: Sequence[Sample],
    shot_counts: Sequence[int],
    draws: int,
    query_count: int,
    absent_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mIoU and the share of empty masks without the class, in percent, per shot count.

    Each of a class's `draws` supports gets its own `query_count` queries, and `absent_count` more
    that lack the class. Queries have the image size of the first shot if the dataset has enough of
    them, as one collection's images would.
    """
    names = sorted({item.name for sample in train for item in sample.instances})
    ious, is_empty = [], []
    for name in names:
        counts = np.zeros((len(shot_counts), 2))
        for draw in range(draws):
            generator = random.Random(f"{name} {draw}")
            pools = [_select_samples(train, name), _select_samples(test, name)]
            size = read_image_size(generator.choice(pools[0]).path)
            alike = [[x for x in pool if read_image_size(x.path) == size] for pool in pools]
            if min(map(len, alike)) >= max(*shot_counts, query_count):
                pools = alike
            supports = generator.sample(pools[0], max(shot_counts))
            candidates = [sample for sample in pools[1] if sample not in supports]
            absent = _select_samples(test, name, False)
            queries, absent = (
                generator.sample(pool, min(count, len(pool)))
                for pool, count in [(candidates, query_count), (absent, absent_count)]
            )
            rows = []
            for index, shots in enumerate(shot_counts):
                _set_support(segmentor, supports[:shots], name)
                for query, result in zip(
                    queries, segmentor([x.path for x in queries]), strict=True
                ):
                    counts[index] += _count_overlap(result.mask, query.load_mask(name))
                rows.append([not x.mask.any() for x in segmentor([x.path for x in absent])])
            is_empty += zip(*rows, strict=True)
        ious.append(counts[:, 0] / counts[:, 1])
    return 100 * np.mean(ious, axis=0), 100 * np.mean(is_empty or [[]], axis=0)


def count_box_matches(predicted: np.ndarray, expected: np.ndarray) -> int:
    """Match xyxy boxes, in order, to their best free ground-truth box at an IoU of 0.5."""
    if not len(predicted):
        return 0
    xywh = [np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]] for boxes in (predicted, expected)]
    is_free = np.ones(len(expected), bool)
    for ious in coco_mask.iou(*(boxes.astype(float) for boxes in xywh), [0] * len(expected)):
        if (ious * is_free).max() >= 0.5:
            is_free[(ious * is_free).argmax()] = False
    return int((~is_free).sum())


def measure_instance_f1(
    segmentor: Any,
    train: Sequence[Sample],
    test: Sequence[Sample],
    name: str,
    query_count: int = 15,
) -> float:
    """Box F1 in percent from one box, the median instance of each of three training images."""
    supports, scores = _select_samples(train, name)[:3], []
    queries = [x for x in _select_samples(test, name) if x not in supports][:query_count]
    for support in supports:
        boxes = sorted(
            support.get_boxes(name).tolist(), key=lambda b: (b[2] - b[0]) * (b[3] - b[1])
        )
        segmentor.set_support([(support.path, tuple(boxes[len(boxes) // 2]), name)])
        match_count = box_count = 0
        for query, result in zip(queries, segmentor([x.path for x in queries]), strict=True):
            match_count += count_box_matches(result.instances.boxes, query.get_boxes(name))
            box_count += len(result.instances) + len(query.get_boxes(name))
        scores.append(200 * match_count / box_count)
    return float(np.mean(scores))


def measure_mosaic(
    segmentor: Any, train: Sequence[Sample], test: Sequence[Sample], name: str
) -> tuple[float, float]:
    """Return the one-shot IoU in percent on 16 images joined into one, and on them one by one."""
    support = _select_samples(train, name)[:1]
    _set_support(segmentor, support, name)
    samples = [x for x in _select_samples([*test, *train], name) if x not in support]
    samples = list({x.path: x for x in samples}.values())[: MOSAIC_GRID**2]
    images = [cv2.resize(read_image(sample.path), MOSAIC_CELL) for sample in samples]
    masks = [cv2.resize(x.load_mask(name).view(np.uint8), MOSAIC_CELL) > 0 for x in samples]

    def join(cells: list[np.ndarray]) -> np.ndarray:
        return np.vstack([np.hstack(cells[row::MOSAIC_GRID]) for row in range(MOSAIC_GRID)])

    joined = _count_overlap(segmentor(join(images)).mask, join(masks))
    separate = sum(map(_count_overlap, (result.mask for result in segmentor(images)), masks))
    return 100 * joined[0] / joined[1], 100 * separate[0] / separate[1]  # type: ignore[index]
