"""Matching the images and the classes of the ground truth to those of the predictions."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wsod_fss.annotations.readers import ImageAnnotation
from wsod_fss.annotations.readers.structures import DEFAULT_CLASS_NAME
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import format_truncated_list, get_name_key
from wsod_fss.images.discovery import ImageFile
from wsod_fss.images.name_index import ImageNameIndex
from wsod_fss.scoring.objects import LabeledImage

BINARY_MASK_NAMES = frozenset({DEFAULT_CLASS_NAME, "class 1", "class 255", "#ffffff"})
"""The names that the foreground of a binary mask can be read as."""


def match_images(
    entries: Sequence[ImageAnnotation], images: Sequence[LabeledImage], path: Path
) -> tuple[list[tuple[ImageAnnotation, LabeledImage]], list[str]]:
    """Pair the entries of the ground truth at `path` with images, and name the other entries.

    Of several entries for one image, that with the most reliable name is used. A tie, or a name
    that fits several images without ground truth, raises `InputError`.
    """
    name_index = ImageNameIndex([ImageFile(Path(x.name), x.name) for x in images], path)
    claims: dict[int, list[tuple[tuple[int, bool], int]]] = defaultdict(list)
    ambiguous_entries = []
    for position, entry in enumerate(entries):
        name = name_index.select_name(entry)
        matches = name_index.find_matches(name)
        if len(matches) == 1:
            rank = entry.name_candidates.index(name), name != images[matches[0]].name
            claims[matches[0]].append((rank, position))
        elif matches:
            ambiguous_entries.append((entry, matches))
    for entry, matches in ambiguous_entries:
        if not claims.keys() >= set(matches):
            names = _format_names([images[index].name for index in matches])
            raise InputError(
                f'{entry.location}: "{entry.file_name}" matches the predicted images {names}. '
                "Write its full relative path, or predict on one directory."
            )
    if not claims:
        raise InputError(
            f"{path}: has none of the predicted images. It lists "
            f"{_format_names([entry.file_name for entry in entries]) or 'no images'}; the "
            f"predictions are for {_format_names([image.name for image in images])}."
        )
    matched_images = {}
    for index in sorted(claims):
        (rank, position), *others = sorted(claims[index])
        if others and others[0][0] == rank:
            raise InputError(
                f"{entries[position].location} and {entries[others[0][1]].location} both match "
                f'the image "{images[index].name}". Give the ground truth of one split only.'
            )
        matched_images[position] = images[index]
    return (
        [(entries[position], image) for position, image in matched_images.items()],
        [x.name_candidates[0] for i, x in enumerate(entries) if i not in matched_images],
    )


def match_classes(
    gt_classes: Sequence[str], classes: Sequence[str], rules: Sequence[str], is_label_map: bool
) -> dict[str, str]:
    """Return the predicted class of each ground-truth class that has one.

    Args:
        gt_classes: The ground truth's class names.
        classes: The predicted class names, in the order of their category ids.
        rules: "NAME=CLASS" items, which take precedence over equal names.
        is_label_map: Whether `gt_classes` may be pixel values and colors instead of names.
    """
    by_key = {get_name_key(name): name for name in reversed(classes)}
    matches = {name: by_key[key] for name in gt_classes if (key := get_name_key(name)) in by_key}
    matches |= _apply_rules(rules, gt_classes, by_key)
    is_unnamed = is_label_map and all(map(_is_generated_name, gt_classes))
    if len(classes) == 1 and not rules:
        is_single = len({*map(get_name_key, gt_classes)}) == 1
        is_binary = is_unnamed and BINARY_MASK_NAMES.issuperset(gt_classes)
        has_default_name = DEFAULT_CLASS_NAME in (classes[0], *gt_classes)
        if is_binary or (is_single and (is_unnamed or has_default_name)):
            return dict.fromkeys(gt_classes, classes[0])
    by_value = {f"class {value}": name for value, name in enumerate(classes, 1)}
    if not matches and is_unnamed and by_value.keys() >= set(gt_classes):
        return by_value
    # Instance maps with many ids are read as "object", and the others as one class per id.
    if not matches or (is_unnamed and not rules and DEFAULT_CLASS_NAME in matches):
        raise InputError(
            f"The ground truth's classes ({_format_names(gt_classes)}) do not match the predicted "
            f"ones ({_format_names(classes)}). Pair them with --match-class NAME=CLASS, or merge "
            "those of the ground truth with --match-class NAME=all."
        )
    return matches


def _is_generated_name(name: str) -> bool:
    return name == DEFAULT_CLASS_NAME or name.startswith(("class ", "#"))


def _apply_rules(
    rules: Sequence[str], gt_classes: Sequence[str], by_key: dict[str, str]
) -> dict[str, str]:
    matches: dict[str, str] = {}
    for rule in rules:
        name_key, _, selector = map(get_name_key, rule.rpartition("="))
        if name_key not in by_key:
            raise InputError(
                f"--match-class {rule}: give NAME=CLASS, where NAME is a predicted class "
                f"({_format_names(list(by_key.values()))})."
            )
        selected = [x for x in gt_classes if get_name_key(x) in (selector, f"class {selector}")]
        if not selected and selector != "all":
            raise InputError(
                f'--match-class {rule}: "{selector}" is not a class of the ground truth '
                f"({_format_names(gt_classes)})."
            )
        for name in selected or gt_classes:
            if matches.setdefault(name, by_key[name_key]) != by_key[name_key]:
                raise InputError(
                    f'--match-class {rule}: "{name}" is already matched to "{matches[name]}".'
                )
    return matches


def _format_names(names: Sequence[str]) -> str:
    return format_truncated_list([f'"{name}"' for name in names])
