"""The datasets of `domains.py`, as images with annotated objects, and their split."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import cv2
import numpy as np

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.datasets import PascalMasks
from wsod_fss.images.decoding import read_image_size

TEST_SIZE, TRAIN_SIZE = 200, 500
WILDLIFE_CLASSES = {"0": "buffalo", "1": "elephant", "2": "rhino", "3": "zebra"}


@dataclass
class Instance:
    """One object: its class, its xyxy box, and a function that gives its (H, W) bool mask."""

    name: str
    box: tuple[float, ...]
    load_mask: Callable[[], np.ndarray]


@dataclass
class Sample:
    """An image and its objects, which are read on first use."""

    path: Path
    load_instances: Callable[[], list[Instance]]

    @cached_property
    def instances(self) -> list[Instance]:
        return self.load_instances()

    def get_boxes(self, name: str) -> np.ndarray:
        """Return the (N, 4) boxes of one class."""
        return np.array([item.box for item in self.instances if item.name == name]).reshape(-1, 4)

    def load_mask(self, name: str) -> np.ndarray:
        """Return the (H, W) bool mask of one class."""
        mask = np.zeros(read_image_size(self.path), bool)
        for item in self.instances:
            if item.name == name:
                mask |= item.load_mask()
        return mask


def read_annotated_images(
    root: Path, images: str, annotations: str, names: dict[str, str] | None = None
) -> list[Sample]:
    """Read a dataset in a standard annotation format. `names` selects and renames its classes."""
    paths = {path.stem: path for path in (root / images).iterdir()}

    def load_instances(path: Path, objects: list) -> list[Instance]:
        size = read_image_size(path)
        return [
            Instance(name, tuple(item.get_box(size)), partial(item.rasterize_mask, size))
            for item in objects
            if (name := item.name if names is None else names.get(item.name.removeprefix("class ")))
        ]

    samples = []
    for image in read_annotations(root / annotations).images:
        key = image.name_candidates[0]
        path = paths.get(key) or paths[Path(key).stem]
        samples.append(Sample(path, partial(load_instances, path, image.objects)))
    return samples


def _read_mask_files(name: str, paths: list[Path]) -> list[Instance]:
    def load_mask(path: Path) -> np.ndarray:
        return np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) > 64

    boxes = {path: cv2.boundingRect(load_mask(path).view(np.uint8)) for path in paths}
    return [
        Instance(name, (x, y, x + width, y + height), partial(load_mask, path))
        for path, (x, y, width, height) in boxes.items()
        if width
    ]


def read_mask_dataset(
    root: Path, pattern: str, name: str, find_masks: Callable[[Path], list[Path]]
) -> list[Sample]:
    """Read a dataset of one class, in which each mask file is one object."""
    return [
        Sample(path, partial(_read_mask_files, name, find_masks(path)))
        for path in root.glob(pattern)
    ]


def read_voc_masks(root: Path) -> list[Sample]:
    """Read every second class of VOC2012 val. A class's mask is one object, without a real box."""
    source, instances = PascalMasks(data_root=str(root), split="val"), defaultdict(list)

    def load_mask(img_id: str, label: int) -> np.ndarray:
        return source.load_mask(img_id, label) == 1

    for img_id, label in source.compute_areas(set(range(2, 21, 2))):
        name = source.classes[label - 1]
        instances[img_id].append(Instance(name, (0, 0, 0, 0), partial(load_mask, img_id, label)))
    return [Sample(source.get_image_path(key), items.copy) for key, items in instances.items()]


READERS: dict[str, Callable[[Path], list[Sample]]] = {
    "VOCdevkit": read_voc_masks,
    "nwpu": lambda root: read_annotated_images(root, "images", "annotations.json"),
    "neu": lambda root: read_annotated_images(root, "images", "annotations"),
    "hardhat": lambda root: read_annotated_images(
        root, "images", "annotations", {"helmet": "helmet", "head": "head"}
    ),
    "wildlife": lambda root: read_annotated_images(
        root, "train/images", "train/labels", WILDLIFE_CLASSES
    ),
    "nuclei": lambda root: read_mask_dataset(
        root, "*/images/*.png", "nucleus", lambda path: sorted(path.parents[1].glob("masks/*"))
    ),
    "wbc": lambda root: read_mask_dataset(
        root, "Dataset 2/*.bmp", "leukocyte", lambda path: [path.with_suffix(".png")]
    ),
    "kolektor": lambda root: read_mask_dataset(
        root, "*/*.jpg", "crack", lambda path: [path.with_name(f"{path.stem}_label.bmp")]
    ),
}


def load_splits(name: str, root: Path) -> dict[str, list[Sample]]:
    """Return the "train" and "test" samples. A set of under 400 images is split in halves."""
    samples = sorted(READERS[name](root), key=lambda sample: sample.path)
    random.Random(0).shuffle(samples)
    test_size = min(TEST_SIZE, len(samples) // 2)
    return {"test": samples[:test_size], "train": samples[test_size : test_size + TRAIN_SIZE]}
