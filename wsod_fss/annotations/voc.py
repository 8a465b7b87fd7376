"""The PASCAL VOC dataset: split lists, objects, label maps and result files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsod_fss.annotations.matlab import load_mat_file
from wsod_fss.annotations.readers import ImageAnnotation
from wsod_fss.annotations.readers.documents import parse_xml
from wsod_fss.annotations.readers.voc_xml import parse_voc
from wsod_fss.errors import InputError
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.text import format_truncated_list, read_lines
from wsod_fss.images.decoding import open_image

VOC_CLASSES: tuple[str, ...] = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
)  # fmt: skip


class VocObjects(NamedTuple):
    """`boxes` is (n, 4) float32 xyxy, continuous and 0-based; `difficult` is (n,) bool."""

    names: list[str]
    boxes: np.ndarray
    difficult: np.ndarray


def read_split(year_dir: Path, task: str, split: str) -> list[str]:
    """Return the image ids in `year_dir`/ImageSets/`task`/`split`.txt, in file order."""
    if not year_dir.is_dir():
        raise InputError(
            f"{year_dir}: no such directory. "
            f"Set --data-root to the VOCdevkit directory that contains {year_dir.name}."
        )
    path = year_dir / "ImageSets" / task / f"{split}.txt"
    if not path.is_file():
        splits = sorted((file.stem for file in path.parent.glob("*.txt")), key=len)
        raise InputError(
            f'{path}: no such split. Extract the archive with "{split}" under --data-root'
            + (f", or use one of: {format_truncated_list(splits)}." if splits else ".")
        )
    line_numbers: dict[str, int] = {}
    for number, line in read_lines(path):
        if len(line.split()) > 1:
            raise InputError(
                f'{path}, line {number}: "{line}" is not one id. Write one image id on each line.'
            )
        if line_numbers.setdefault(line, number) != number:
            raise InputError(
                f'{path}, line {number}: "{line}" is also on line {line_numbers[line]}. Remove one.'
            )
    if not line_numbers:
        raise InputError(f"{path}: the split is empty. Write one image id on each line.")
    return list(line_numbers)


def read_objects(xml: Path) -> VocObjects:
    """Read the names, boxes and difficult flags of one image's objects."""
    image = _read_image_annotation(xml)
    boxes = [shape.get_box(image.size or (0, 0)) for shape in image.shapes]
    return VocObjects(
        names=[shape.name for shape in image.shapes],
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        difficult=np.array([shape.is_difficult for shape in image.shapes], bool),
    )


def read_object_names(xml: Path) -> list[tuple[str, bool]]:
    """Return each object's (name, difficult). No box is parsed, so none can leak into training."""
    return [(shape.name, shape.is_difficult) for shape in _read_image_annotation(xml).shapes]


def read_label_map(png: Path) -> np.ndarray:
    """Read (H, W) uint8 class indices from a palette or grayscale PNG, or SBD's .mat file."""
    if Path(png).suffix.lower() == ".mat":
        return _read_sbd_label_map(Path(png))
    with open_image(png) as image:
        if image.format != "PNG" or image.mode not in ("P", "L"):
            raise InputError(
                f"{png}: a {image.format} image of mode {image.mode} contains no class indices. "
                "Use a palette or 8-bit grayscale PNG."
            )
        return np.array(image)


def get_voc_palette() -> np.ndarray:
    """Return VOC's (256, 3) uint8 colors. Index bit 3i + c sets bit 7 - i of RGB channel c."""
    bits = np.arange(256)[:, None] >> np.arange(9) & 1
    return (np.array([128, 64, 32]) @ bits.reshape(256, 3, 3)).astype(np.uint8)


def write_result_files(
    output_directory: Path,
    split: str,
    classes: Sequence[str],
    ids: Sequence[str],
    detections: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> None:
    """Write the evaluation server's file for each class.

    `detections` holds each image's (n, 4) xyxy boxes, (n,) scores and (n,) class indices.
    """
    lines: list[list[str]] = [[] for _ in classes]
    for image_id, (boxes, scores, labels) in zip(ids, detections, strict=True):
        for (x1, y1, x2, y2), score, label in zip(
            boxes.tolist(), scores.tolist(), labels.tolist(), strict=True
        ):
            # Fixed-point notation would round small scores to equal values and reorder them.
            lines[label].append(
                f"{image_id} {score:.9g} {x1 + 1:.2f} {y1 + 1:.2f} {x2:.2f} {y2:.2f}\n"
            )
    for name, class_lines in zip(classes, lines, strict=True):
        write_atomically(output_directory / f"comp4_det_{split}_{name}.txt", "".join(class_lines))


def _read_image_annotation(path: Path) -> ImageAnnotation:
    return parse_voc(parse_xml(path), path).images[0]


def _read_sbd_label_map(path: Path) -> np.ndarray:
    content = load_mat_file(path)
    try:
        labels = np.asarray(content["GTcls"]["Segmentation"].item())
    except (LookupError, TypeError, ValueError):
        labels = np.empty(0)
    if labels.ndim != 2 or not np.isin(labels, range(256)).all():
        raise InputError(
            f"{path}: no GTcls.Segmentation array of class indices from 0 to 255. "
            "Use the files of SBD's cls directory."
        )
    return np.ascontiguousarray(labels, np.uint8)
