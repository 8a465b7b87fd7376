"""YOLO text labels: one file for each image, with a normalized box or polygon on each line."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from wsod_fss.annotations.readers.geometry import (
    Shape,
    Size,
    compute_bounding_box,
    create_polygon_shape,
    parse_points,
)
from wsod_fss.annotations.readers.structures import AnnotationSet, ImageAnnotation, ObjectAnnotation
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import normalize_name, read_bytes, read_lines, read_text
from wsod_fss.images.discovery import is_hidden

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LIST_PATTERN = re.compile(r"_?classes\.txt|labels\.txt|.*\.names|_darknet\.labels", re.I)
_SPLIT_LIST_STEMS = ("train", "val", "valid", "test", "trainval")
# Matches malformed rows too, so that they are reported instead of skipped.
_ROW_PATTERN = re.compile(rb"\A\W*\d+[ \t]+\S|^\W*\w+([ \t,;]+-?[\d.][\d.e+-]*){4}", re.MULTILINE)
# Boxes that extend past the image border give normalized coordinates slightly outside [0, 1].
_COORDINATE_TOLERANCE = 0.5


class ClassList(NamedTuple):
    """The class name of each index, and the file that declares them."""

    names: dict[int, str]
    path: Path
    has_keypoints: bool = False


def is_label_file(path: Path) -> bool:
    """Return whether a .txt file holds labels, as opposed to class names, a split or a README."""
    if _NAME_LIST_PATTERN.fullmatch(path.name):
        return False
    if path.stem.lower().startswith(("readme", "license")):
        return False
    content = read_bytes(path).replace(b"\0", b"")  # Lets the pattern match UTF-16 too.
    if _ROW_PATTERN.search(content):
        return True
    if path.stem.lower() in _SPLIT_LIST_STEMS:
        return False
    return "labels" in path.absolute().parts[-3:-1] or not re.search(rb"\w", content)


def parse_yolo(path: Path, class_list: ClassList | None) -> AnnotationSet:
    """Read one label file. Without a `class_list`, index 3 is named "class 3"."""
    has_keypoints = class_list is not None and class_list.has_keypoints
    shapes = []
    for number, line in read_lines(path):
        index_text, *coordinates = line.split(maxsplit=1)
        if not (coordinates and re.fullmatch(r"\d{1,9}(\.0*)?(e\+\d\d)?", index_text)):
            raise InputError(
                f'{path}, line {number}: "{line[:60]}" is not a YOLO row. Write a class index '
                "and normalized coordinates, separated by spaces."
            )
        index = int(float(index_text))
        if class_list and index not in class_list.names:
            raise InputError(
                f"{path}, line {number}: class index {index} is not among the "
                f"{len(class_list.names)} classes of {class_list.path}. Indices start at 0."
            )
        name = class_list.names[index] if class_list else f"class {index}"
        text = " ".join(coordinates[0].split()[:4]) if has_keypoints else coordinates[0]
        shapes.append(ObjectAnnotation(name, path, f"line {number}", text, _parse_shape))
    return AnnotationSet("YOLO", [], [ImageAnnotation(path.stem, str(path), shapes=shapes)])


def find_class_list(
    directory: Path, root: Path, cache: dict[Path, ClassList | None]
) -> ClassList | None:
    """Return the class list nearest to a directory of label files.

    The search ascends to the parent of `root` or of a directory named `labels`, whichever is
    higher, and one more level for the layout `train/labels`. `cache` holds each directory's result.
    """
    directory, root = Path(os.path.abspath(directory)), Path(os.path.abspath(root))  # noqa: PTH100
    ancestors = [directory, *directory.parents]
    depth = ancestors.index(root) + 2
    depth = max([depth, *(i + 3 for i, path in enumerate(ancestors) if path.name == "labels")][:2])
    for ancestor in ancestors[:depth]:
        if ancestor not in cache:
            cache[ancestor] = _read_directory_class_list(ancestor)
        if cache[ancestor]:
            return cache[ancestor]
    return None


def read_class_list(path: Path) -> ClassList | None:
    """Read `classes.txt` or `data.yaml`. Return None for a YAML file without `names`."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return _read_yaml_class_list(path)
    names = [normalize_name(line) for line in read_text(path).rstrip().splitlines()]
    if not names:
        raise InputError(f"{path}: no class names. Write one on each line, or remove the file.")
    if "" in names:
        raise InputError(
            f"{path}, line {names.index('') + 1}: blank line, so the class indices are ambiguous. "
            "Write one class name on each line."
        )
    matches = [re.fullmatch(rf"{index}[:,]? (.+)", name) for index, name in enumerate(names)]
    if all(matches):
        names = [match[1] for match in matches if match]
    return ClassList(dict(enumerate(names)), path)


def _read_directory_class_list(directory: Path) -> ClassList | None:
    paths = [
        path
        for path in sorted(directory.glob("*"))
        if path.suffix.lower() in YAML_SUFFIXES or _NAME_LIST_PATTERN.fullmatch(path.name)
        if path.is_file() and not is_hidden(path.name)
    ]
    class_lists = [class_list for path in paths if (class_list := read_class_list(path))]
    for other in class_lists[1:]:
        if other.names != class_lists[0].names:
            raise InputError(
                f"{class_lists[0].path} and {other.path} declare different class names. "
                "Make them equal, or move one to another directory."
            )
    return max(class_lists, key=lambda class_list: class_list.has_keypoints, default=None)


def _read_yaml_class_list(path: Path) -> ClassList | None:
    text = read_text(path)
    if not re.search(r"\bnames\W*:", text):
        return None
    try:
        # BaseLoader constructs only strings, so a class named `no` or `007` keeps its spelling.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not valid YAML ({cause}). Correct it.") from None
    if not isinstance(content, dict) or "names" not in content:
        return None
    names = content["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise InputError(f'{path}: "names" is not a list of class names. Write names: [cat, dog].')
    names = {int(key): normalize_name(name) for key, name in names.items()}
    return ClassList(dict(sorted(names.items())), path, "kpt_shape" in content)


def _parse_shape(text: str, size: Size) -> Shape:
    values = text.split()
    if len(values) < 4:
        raise ValueError(f"expected at least 4 coordinates, got {len(values)}")
    points = parse_points(values[: len(values) // 2 * 2])  # An odd last value is a confidence.
    if np.abs(points - 0.5).max() > 0.5 + _COORDINATE_TOLERANCE:
        raise ValueError(f"coordinate {np.abs(points).max():g} is not normalized to [0, 1]")
    points *= size[::-1]
    if len(points) > 2:
        return create_polygon_shape([points])
    center, extent = points
    return Shape(compute_bounding_box(np.array([center - extent / 2, center + extent / 2])))
