"""The COCO dataset: its directory layout, a pycocotools index, and class masks."""

import contextlib
import io
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pycocotools.coco import COCO

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.readers.coco_json import parse_segmentation, validate_coco
from wsod_fss.annotations.readers.structures import convert_geometry_errors
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_json


def open_coco(path: Path) -> COCO:
    """Validate and index a COCO file. Missing or repeated annotation ids are renumbered from 1."""
    dataset = read_json(path)
    validate_coco(dataset, path)
    annotations = dataset["annotations"]
    unique_ids = {entry["id"] for entry in annotations if isinstance(entry.get("id"), int | str)}
    if len(unique_ids) < len(annotations):  # pycocotools would keep the last entry of each id.
        for number, entry in enumerate(annotations, 1):
            entry["id"] = number
    return index_coco(dataset)


def index_coco(dataset: dict[str, Any]) -> COCO:
    """Index the content of a COCO file, without pycocotools' progress messages."""
    coco = COCO()
    coco.dataset = dataset
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


def locate_split(root: Path, split: Literal["train", "val"] | str) -> tuple[Path, Path]:
    """Return a split's annotation file and image directory.

    The 2014 release takes precedence over 2017, because COCO-20i is defined on it.
    """
    if not root.is_dir():
        raise InputError(f"{root}: no such directory. Set --data-root to the coco directory.")
    for year in (2014, 2017):
        annotation_file = root / "annotations" / f"instances_{split}{year}.json"
        for image_directory in (root / f"{split}{year}", root / "images" / f"{split}{year}"):
            if annotation_file.is_file() and image_directory.is_dir():
                return annotation_file, image_directory
    raise InputError(
        f"{root}: no annotations/instances_{split}2017.json with a {split}2017 directory, nor "
        "their 2014 equivalents. Extract both there, or set --data-root to their directory."
    )


def rasterize_class_mask(annotations: list[dict], size: tuple[int, int]) -> np.ndarray:
    """Rasterize the segmentations of one class in an image whose (H, W) is `size`.

    Returns:
        (H, W) uint8: 1 on objects, 255 on crowd pixels that no object covers, 0 elsewhere.
    """
    mask = np.zeros(size, np.uint8)
    for annotation in sorted(annotations, key=lambda entry: not entry.get("iscrowd")):
        with convert_geometry_errors(f"COCO annotation {annotation.get('id')}"):
            shape = parse_segmentation(annotation.get("segmentation"))
            if shape and shape.rasterize:
                slices, pixels = shape.rasterize(size)
                mask[slices][pixels] = IGNORE_INDEX if annotation.get("iscrowd") else 1
    return mask
