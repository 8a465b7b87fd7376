"""Precomputed box proposals, as other projects publish them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from wsod_fss.annotations.matlab import load_mat_file
from wsod_fss.annotations.safe_pickle import InstanceDataFields, load_arrays
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import IMAGE_SUFFIXES
from wsod_fss.images.discovery import is_hidden

# The column order, and the offsets to continuous coordinates. The digit is the first pixel's index.
LAYOUTS = {
    "xyxy": ([0, 1, 2, 3], [0, 0, 0, 0]),
    "xyxy0": ([0, 1, 2, 3], [0, 0, 1, 1]),
    "xyxy1": ([0, 1, 2, 3], [-1, -1, 0, 0]),
    "yxyx0": ([1, 0, 3, 2], [0, 0, 1, 1]),
    "yxyx1": ([1, 0, 3, 2], [-1, -1, 0, 0]),
}


class _StoredProposals(NamedTuple):
    """Each requested image's (boxes, scores or None), and this container's default layouts."""

    entries: list[tuple[Any, Any]]
    layouts: tuple[str, ...]
    # True: the first valid layout is used. False: exactly one layout must be valid.
    is_ranked: bool = True


def read_proposals(
    path: Path, ids: Sequence[str], sizes: Sequence[tuple[int, int]], layout: str | None = None
) -> list[np.ndarray]:
    """Return (n, 4) float32 xyxy boxes for each image id, sorted by descending score.

    `sizes` holds each image's (H, W). `layout` is a key of `LAYOUTS`; by default it follows from
    the container format.
    """
    if layout is not None and layout not in LAYOUTS:
        raise InputError(f'{path}: no layout "{layout}". Use one of {", ".join(LAYOUTS)}.')
    read_file = _read_directory if path.is_dir() else _read_mat if _is_mat(path) else _read_pickle
    try:
        stored = read_file(path, ids)
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: unknown proposal format ({error!r}). docs/inputs.md lists the formats."
        ) from None
    boxes = [
        _sort_by_score(*entry, location=f"{path}, image {name}")
        for name, entry in zip(ids, stored.entries, strict=True)
    ]

    def get_layout_error(candidate: str) -> str | None:
        for name, image_boxes, size in zip(ids, boxes, sizes, strict=True):
            if (is_outside := _find_invalid_boxes(image_boxes, size, candidate)).any():
                return (
                    f"{path}, image {name}: in layout {candidate}, the box "
                    f"{image_boxes[is_outside][0].tolist()} is invalid for an image of "
                    f"{size[1]} x {size[0]} px."
                )
        return None

    candidates = (layout,) if layout else stored.layouts
    valid_layouts = [candidate for candidate in candidates if get_layout_error(candidate) is None]
    if not valid_layouts:
        alternatives = " or ".join(
            f'"{name}"' for name in LAYOUTS if get_layout_error(name) is None
        )
        remedy = (
            f"Set layout to {alternatives}."
            if alternatives
            else "Pass the proposals of these images."
        )
        raise InputError(f"{get_layout_error(candidates[0])} {remedy}")
    if len(valid_layouts) > 1 and not stored.is_ranked and any(map(len, boxes)):
        raise InputError(
            f"{path}: the boxes could be {' or '.join(valid_layouts)} (the digit is the first "
            "pixel's index). Set layout to one of them."
        )
    return [
        _convert_and_clip(image_boxes, size, valid_layouts[0])
        for image_boxes, size in zip(boxes, sizes, strict=True)
    ]


def _is_mat(path: Path) -> bool:
    return path.suffix.lower() == ".mat"


def _read_directory(directory: Path, ids: Sequence[str]) -> _StoredProposals:
    files = [file for file in directory.rglob("*") if _is_mat(file) and not is_hidden(file.name)]
    rows = _find_rows((file.stem.removesuffix("_boxes") for file in files), ids, directory)
    entries = [_get_image_entry(load_mat_file(files[row])) for row in rows]
    return _StoredProposals(entries, ("xyxy0", "xyxy1"), is_ranked=False)


def _read_mat(path: Path, ids: Sequence[str]) -> _StoredProposals:
    content = load_mat_file(path)
    if "boxes" not in content or content["boxes"].dtype != object:
        if len(ids) != 1:
            raise InputError(
                f'{path}: no cell array "boxes" for {len(ids)} images. '
                "If there is a .mat file for each image, pass their directory."
            )
        return _StoredProposals([_get_image_entry(content)], ("xyxy0", "xyxy1"), is_ranked=False)
    boxes = content["boxes"].ravel()
    scores = content.get("boxScores", content.get("scores"))
    rows: Iterable[int] = range(len(ids))
    if "images" in content:
        rows = _find_rows(
            (np.asarray(name).item() for name in content["images"].ravel()), ids, path
        )
    elif len(boxes) != len(ids):
        raise InputError(
            f"{path}: boxes for {len(boxes)} unnamed images, but {len(ids)} are requested. "
            'Use the file of this whole split, or add a cell array "images" of ids.'
        )
    entries = [(boxes[row], None if scores is None else scores.ravel()[row]) for row in rows]
    return _StoredProposals(entries, ("yxyx1",))


def _get_image_entry(content: dict[str, np.ndarray]) -> tuple[Any, Any]:
    if "proposals" in content:
        struct = content["proposals"].ravel()[0]
        content = {field: struct[field] for field in struct.dtype.names}
    return content["boxes"], content.get("scores")


def _read_pickle(path: Path, ids: Sequence[str]) -> _StoredProposals:
    content = load_arrays(path)
    if not isinstance(content, dict):
        raise TypeError(f"it holds a {type(content).__name__}, not a dict")
    if "boxes" not in content:
        values = list(content.values())
        return _StoredProposals(
            [_get_mmdet_entry(values[row]) for row in _find_rows(content, ids, path)], ("xyxy",)
        )
    if content.get("bbox_mode", 0) != 0:
        raise InputError(f"{path}: bbox_mode is {content['bbox_mode']}. Save it as XYXY_ABS.")
    names = content["indexes" if "indexes" in content else "ids"]
    if len(names) != len(content["boxes"]):
        raise ValueError(f"{len(names)} ids, but boxes for {len(content['boxes'])} images")
    scores = content.get("objectness_logits", content.get("scores"))
    entries = [
        (content["boxes"][row], None if scores is None else scores[row])
        for row in _find_rows(names, ids, path)
    ]
    # Detectron's (x2, y2) is inclusive; Detectron2's is exclusive.
    return _StoredProposals(
        entries, ("xyxy",) if "objectness_logits" in content else ("xyxy0", "xyxy")
    )


def _get_mmdet_entry(value: Any) -> tuple[Any, Any]:
    fields = vars(value) if isinstance(value, InstanceDataFields) else value
    return (fields["bboxes"], fields.get("scores")) if isinstance(fields, dict) else (value, None)


def _find_rows(names: Iterable[Any], ids: Sequence[str], path: Path) -> list[int]:
    """Return the index of each id in `names`, which may hold ids, file names or numbers."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        rows.setdefault(_normalize_id(name), []).append(row)
    indices = []
    for name in ids:
        matches = rows.get(_normalize_id(name), [])
        if len(matches) != 1:
            raise InputError(
                f'{path}: {len(matches) or "no"} entries for image "{name}". '
                "Pass the proposals of this split, with one entry for each image."
            )
        indices.append(matches[0])
    return indices


def _normalize_id(name: Any) -> str:
    file = PureWindowsPath(name.decode() if isinstance(name, bytes) else str(name).strip())
    stem = file.stem if file.suffix.lower() in IMAGE_SUFFIXES else file.name
    # COCO-style files number VOC's 2008_000123 as 2008000123, and 000005 as 5.
    number = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(\d+|\d{4}_\d{6})", stem)
    return str(int(number[1])) if number else stem


def _sort_by_score(boxes: Any, scores: Any, location: str) -> np.ndarray:
    try:
        boxes = np.asarray(boxes, np.float32)
        scores = np.asarray(() if scores is None else scores, np.float64).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{location}: the boxes are not numbers. Pass an n x 4 array.") from None
    if not boxes.size:
        return np.zeros((0, 4), np.float32)
    if boxes.ndim != 2 or boxes.shape[1] not in (4, 5) or len(scores) not in (0, len(boxes)):
        raise InputError(
            f"{location}: boxes of shape {boxes.shape} with {len(scores)} scores. "
            "Pass an n x 4 array, and n scores or none."
        )
    if boxes.shape[1] == 5 and not len(scores):
        scores = boxes[:, 4]
    return boxes[np.argsort(-scores, kind="stable"), :4] if len(scores) else boxes[:, :4]


def _convert_layout(boxes: np.ndarray, layout: str) -> np.ndarray:
    order, offsets = LAYOUTS[layout]
    return boxes[:, order] + np.array(offsets, np.float32)


def _find_invalid_boxes(boxes: np.ndarray, size: tuple[int, int], layout: str) -> np.ndarray:
    x1, y1, x2, y2 = _convert_layout(boxes, layout).T
    tolerance = 0.5  # Boxes rescaled from a resized image have sub-pixel errors.
    is_inside = (
        (x1 >= -tolerance)
        & (y1 >= -tolerance)
        & (x2 <= size[1] + tolerance)
        & (y2 <= size[0] + tolerance)
    )
    return ~(is_inside & (x1 <= x2) & (y1 <= y2))


def _convert_and_clip(boxes: np.ndarray, size: tuple[int, int], layout: str) -> np.ndarray:
    boxes = _convert_layout(boxes, layout).clip(0, np.array(size[::-1] * 2, np.float32))
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
