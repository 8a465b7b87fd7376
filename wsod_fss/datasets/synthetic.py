"""Synthetic images in VOC's layout, for the demo and the tests."""

import colorsys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
from PIL import Image

from wsod_fss.annotations.voc import get_voc_palette

COLORS = (
    *("red", "orange", "yellow", "lime", "green", "mint"),
    *("cyan", "azure", "blue", "violet", "magenta", "rose"),
)
SHAPES = {"triangle": 3, "square": 4, "disc": 24}
# Neighboring hues fall in different folds, so that each fold trains on hues from the whole circle.
_HUES = [hue for first in range(4) for hue in range(first, len(COLORS), 4)]
SYNTHETIC_CLASSES = tuple(f"{COLORS[hue]} {list(SHAPES)[hue % 3]}" for hue in _HUES)
SIZE = (96, 128)


def draw_image(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An RGB image of one to three objects on a textured background, and its label map."""
    background = random.uniform(70, 180, (4, 5, 1)) + random.uniform(-18, 18, (4, 5, 3))
    image = cv2.resize(background, SIZE[::-1], interpolation=cv2.INTER_CUBIC)
    labels = np.zeros(SIZE, np.uint8)
    for label in random.permutation(len(_HUES))[: random.integers(1, 4)].tolist():
        radius, corners = random.uniform(15, 27), list(SHAPES.values())[_HUES[label] % 3]
        center = random.uniform(radius, np.subtract(SIZE[::-1], radius))
        angles = random.uniform(0, 7) + np.arange(corners) * 2 * np.pi / corners
        polygon = np.rint(center + radius * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)
        inside = cv2.fillPoly(np.zeros(SIZE, np.uint8), [polygon], 1) > 0
        if not labels[inside].any():
            hue = (_HUES[label] + random.uniform(-0.1, 0.1)) / len(COLORS) % 1
            image[inside] = colorsys.hsv_to_rgb(hue, 0.85, random.uniform(190, 250))
            labels[inside] = label + 1
    return (image + random.normal(0, 5, image.shape)).clip(0, 255).astype(np.uint8), labels


def _create_annotation(labels: np.ndarray) -> ElementTree.ElementTree:
    root = ElementTree.Element("annotation")
    for label in np.unique(labels[labels > 0]).tolist():
        item = ElementTree.SubElement(root, "object")
        ElementTree.SubElement(item, "name").text = SYNTHETIC_CLASSES[label - 1]
        x, y, width, height = cv2.boundingRect((labels == label).view(np.uint8))
        box = ElementTree.SubElement(item, "bndbox")
        for side, value in {
            "xmin": x + 1,
            "ymin": y + 1,
            "xmax": x + width,
            "ymax": y + height,
        }.items():
            ElementTree.SubElement(box, side).text = str(value)
    return ElementTree.ElementTree(root)


def write_synthetic_dataset(devkit: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `devkit/VOC2012`, with the splits "train" and "val"."""
    root, random = devkit / "VOC2012", np.random.default_rng(seed)
    lists = ("ImageSets/Main", "ImageSets/Segmentation")
    for directory in ("JPEGImages", "Annotations", "SegmentationClass", *lists):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for split, count in [("train", train), ("val", val)]:
        names = [f"{split}_{number:04d}" for number in range(count)]
        for directory in lists:
            (root / directory / f"{split}.txt").write_text("\n".join(names) + "\n")
        for name in names:
            image, labels = draw_image(random)
            Image.fromarray(image).save(root / "JPEGImages" / f"{name}.jpg", quality=92)
            mask = Image.fromarray(labels)
            mask.putpalette(get_voc_palette().tobytes())
            mask.save(root / "SegmentationClass" / f"{name}.png")
            _create_annotation(labels).write(root / "Annotations" / f"{name}.xml")
