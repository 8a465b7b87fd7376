"""Adding fully annotated images, as `fit --boxes` names them, to a tag table."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.readers import ImageAnnotation, read_annotations
from wsod_fss.annotations.readers.structures import BACKGROUND_LABELS, IGNORE_LABEL
from wsod_fss.annotations.tag_table import LabeledBox, TagTable
from wsod_fss.annotations.tags.builder import get_tag_key
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import escape_unprintable, format_truncated_list
from wsod_fss.images.decoding import read_image_size
from wsod_fss.images.discovery import ImageFile
from wsod_fss.images.name_index import ImageNameIndex

MAX_ASPECT_RATIO_ERROR = 0.02


def add_boxes(table: TagTable, path: Path, name_index: ImageNameIndex) -> TagTable:
    """Return `table` with the images, classes and boxes of the annotations at `path`.

    An annotated image's tags become the classes of its boxes. A contradicted tag is kept only if
    the image or the class has no box at all, as in the export of an unfinished annotation task.
    """
    findings: dict[str, list[str]] = defaultdict(list)
    entries = _match_entries(path, name_index, findings)
    names = {get_tag_key(name): name for name in table.classes}
    boxes: dict[ImageFile, list[LabeledBox]] = {}
    for image, entry in entries.items():
        boxes[image] = []
        for box in _read_boxes(entry, image, findings):
            name = box.name and names.setdefault(get_tag_key(box.name), box.name)
            boxes[image].append(box._replace(name=name))
    boxed_classes = {box.name for row in boxes.values() for box in row if not box.is_ignored}
    if not boxed_classes and not table.classes:
        cause = "".join(f" ({message})" for message in findings)
        raise InputError(f"{path}: no usable box{cause}. Draw or correct some boxes.")

    classes = [names[key] for key in sorted(names)]
    rows = {image: row for row, image in enumerate(dict.fromkeys([*table.images, *boxes]))}
    tags = np.full((len(rows), len(classes)), UNKNOWN, np.int8)
    tags[: len(table.images), list(map(classes.index, table.classes))] = table.tags
    for image, row in list(boxes.items()):
        states = tags[rows[image]]
        if not row and (states == PRESENT).any():
            findings["kept the tags of images without any box"].append(image.name)
            del boxes[image]
            continue
        for label, name in enumerate(classes):
            ignored = [box.is_ignored for box in row if box.name == name]
            if ignored:
                states[label] = UNKNOWN if all(ignored) else PRESENT
            elif name in boxed_classes:
                if states[label] == PRESENT:
                    findings["removed tags without a box"].append(f"{name} in {image.name}")
                states[label] = ABSENT
            elif rows[image] >= len(table.images):
                states[label] = ABSENT
    if table.classes:
        findings["classes that the tags do not name"] = sorted(boxed_classes - {*table.classes})
    findings["skipped entries without an image"] = name_index.missing_names
    notes = [
        f"{path}: {message}: {format_truncated_list(items, 20)}."
        for message, items in findings.items()
        if items
    ]
    return TagTable(classes, list(rows), tags, table.notes + notes, boxes)


def _match_entries(
    path: Path, name_index: ImageNameIndex, findings: dict[str, list[str]]
) -> dict[ImageFile, ImageAnnotation]:
    entries: dict[ImageFile, ImageAnnotation] = {}
    for entry in read_annotations(path).images:
        if entry.is_model_labeled:
            findings["ignored unedited model-labelled images"].append(entry.file_name)
            continue
        if (index := name_index.resolve_entry(entry)) is None:
            continue
        if (other := entries.setdefault(name_index.images[index], entry)) is not entry:
            name = name_index.select_name(entry)
            raise InputError(
                f'{other.location} and {entry.location} both annotate "{name}". Remove one.'
            )
    return entries


def _read_boxes(
    entry: ImageAnnotation, image: ImageFile, findings: dict[str, list[str]]
) -> Sequence[LabeledBox]:
    try:
        size = read_image_size(image.path)
    except InputError:
        return []  # `fit` reports unreadable images later.
    height, width = entry.size or size
    if abs(width * size[0] / (height * size[1]) - 1) > MAX_ASPECT_RATIO_ERROR:
        raise InputError(
            f"{entry.location}: annotates {width} x {height} px, but {image.name} is "
            f"{size[1]} x {size[0]} px when upright. Correct the size, or annotate it again."
        )
    boxes = []
    for shape in entry.shapes:
        if shape.name.lower() in BACKGROUND_LABELS:
            continue
        box = np.divide(shape.get_box((height, width)), (width, height) * 2).clip(0, 1)
        if (box[2:] <= box[:2]).any():
            findings["skipped shapes without an area inside the image"].append(shape.location)
            continue
        name = "" if shape.name.lower() == IGNORE_LABEL else escape_unprintable(shape.name)
        is_ignored = shape.is_crowd or shape.is_difficult or not name
        boxes.append(LabeledBox(name, tuple(box.tolist()), is_ignored))
    return boxes
