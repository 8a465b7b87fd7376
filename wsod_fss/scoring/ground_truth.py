"""Reading the ground truth of the predicted images, from annotation files or mask images."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.masks.class_matching import get_display_name
from wsod_fss.annotations.masks.parsed_mask import SIZE_TOLERANCE, ParsedMask, SupportImage
from wsod_fss.annotations.masks.raster import read_raster_mask
from wsod_fss.annotations.readers import ImageAnnotation, ObjectAnnotation, read_annotations
from wsod_fss.annotations.readers.geometry import MaskPatch, Size
from wsod_fss.annotations.readers.structures import BACKGROUND_LABELS, IGNORE_LABEL
from wsod_fss.annotations.readers.yolo_txt import find_class_list, is_label_file
from wsod_fss.errors import InputError
from wsod_fss.exporters.labels import encode_regions
from wsod_fss.exporters.rle import encode_patch
from wsod_fss.images.discovery import ImageFile, find_images, is_hidden
from wsod_fss.images.name_index import has_image_suffix
from wsod_fss.progress import create_progress_bar
from wsod_fss.scoring.matching import BINARY_MASK_NAMES, match_images
from wsod_fss.scoring.objects import LabeledImage, LabeledObject, convert_annotation, merge_groups

MASK_FORMAT_NAME = "mask images"
_MASK_NAME_SUFFIX = re.compile(r"[_.-](masks?|labels?|gt|seg|segmentation)(?=\.\w+$)", re.I)
_IGNORE_VALUE_NAME = f"class {IGNORE_INDEX}"


@dataclass
class GroundTruth:
    """The outcome of `read_ground_truth`."""

    format_name: str
    classes: list[str]
    images: list[LabeledImage]
    """The predicted images that have ground truth."""
    unmatched_names: list[str]
    """The images that only the ground truth has."""
    ignored_counts: Counter[str] = field(default_factory=Counter)
    """The number of annotations that do not count as objects, by their description."""
    model_labeled_count: int = 0
    """The number of `images` whose annotations are an unedited export of this package."""


def read_ground_truth(path: Path, images: Sequence[LabeledImage]) -> GroundTruth:
    """Set the `ground_truth` of each of `images` that the file or directory `path` lists."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    if _holds_only_masks(path):
        return _read_masks(path, images)
    annotations = read_annotations(path)
    pairs, unmatched_names = match_images(annotations.images, images, path)
    ground_truth = GroundTruth(
        annotations.format_name, annotations.classes, [pair[1] for pair in pairs], unmatched_names
    )
    for entry, image in create_progress_bar(pairs, "Reading", len(pairs), 0, True):
        image.ground_truth = _convert_entry(entry, image, ground_truth.ignored_counts)
        ground_truth.model_labeled_count += entry.is_model_labeled
    boxes = [item.box for _, image in pairs for item in image.ground_truth if not item.is_crowd]
    if boxes and np.max(boxes) <= 1.01:
        raise InputError(f"{path}: all coordinates are between 0 and 1. Give them in pixels.")
    return ground_truth


def _holds_only_masks(path: Path) -> bool:
    if not path.is_dir():
        return has_image_suffix(path.name)
    has_images = False
    for file in path.rglob("*"):
        if not any(map(is_hidden, file.relative_to(path).parts)):
            suffix = file.suffix.lower()
            if suffix in (".json", ".xml") or (suffix == ".txt" and is_label_file(file)):
                return False
            has_images |= has_image_suffix(file.name)
    return has_images


def _convert_entry(
    entry: ImageAnnotation, image: LabeledImage, ignored_counts: Counter[str]
) -> list[LabeledObject]:
    height, width = size = image.size
    if entry.size and np.abs(np.subtract(entry.size, size)).max() > SIZE_TOLERANCE:
        raise InputError(
            f"{entry.location}: the image size is {entry.size[1]} x {entry.size[0]} px, but the "
            f'predictions for "{image.name}" are for {width} x {height} px. Annotate and predict '
            "the same image, upright and at the same size."
        )
    objects: list[LabeledObject] = []
    group_ids = []
    for annotation in sorted(entry.shapes, key=lambda shape: shape.z_order):
        shape = annotation.parse_shape(size)
        x1, y1, x2, y2 = shape.box
        if not (shape.has_area and x1 < x2 and y1 < y2):
            ignored_counts["points, lines and empty shapes"] += 1
        elif x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
            raise InputError(
                f"{annotation.location}: lies outside the {width} x {height} px of "
                f'"{image.name}". Correct it, or predict on the image that was annotated.'
            )
        elif annotation.name.lower() in BACKGROUND_LABELS:
            _erase_background(objects, annotation, size)
        else:
            objects.append(convert_annotation(annotation, size))
            group_ids.append(_get_group_id(annotation))
    objects = merge_groups(objects, group_ids, size)
    for item in objects:
        if item.name.lower() == IGNORE_LABEL:
            item.name, item.is_crowd = IGNORE_LABEL, True
        ignored_counts["crowd and ignore regions"] += item.is_crowd
        ignored_counts["difficult objects"] += item.is_difficult
    # A tag without a shape means that the class is at an unknown position in the image.
    for name in set(entry.tags) - {item.name for item in objects}:
        ignored_counts["tags without a shape"] += 1
        objects.append(LabeledObject(name, (0, 0, width, height), is_crowd=True))
    return objects


def _get_group_id(annotation: ObjectAnnotation) -> str | None:
    """Return the id by which LabelMe and CVAT join the parts of an occluded object."""
    fields = annotation.raw_geometry if isinstance(annotation.raw_geometry, dict) else {}
    group_id = fields.get("group_id") if "category_id" not in fields else None
    return None if group_id in (None, "", "0") else str(group_id)  # CVAT's "0" is no group.


def _erase_background(objects: list[LabeledObject], hole: ObjectAnnotation, size: Size) -> None:
    is_background = hole.rasterize_mask(size)
    for item in objects:
        if item.counts:
            slices, pixels = item.decode_mask(size)
            item.counts = encode_patch(MaskPatch(slices, pixels & ~is_background[slices]), size)


def _read_masks(path: Path, images: Sequence[LabeledImage]) -> GroundTruth:
    entries = [
        ImageAnnotation(
            file.name, str(file.path), path_names=[_MASK_NAME_SUFFIX.sub("", file.name)]
        )
        for file in _list_mask_files(path)
    ]
    pairs, unmatched_names = match_images(entries, images, path)
    ground_truth = GroundTruth(MASK_FORMAT_NAME, [], [pair[1] for pair in pairs], unmatched_names)
    ignore_region_count = 0
    for entry, image in create_progress_bar(pairs, "Reading", len(pairs), 0, True):
        mask = _read_mask_file(Path(entry.location), image)
        ignore_region_count += mask.has_ignore_region
        height, width = image.size
        names = dict(enumerate(map(get_display_name, mask.classes)))
        image.ground_truth = [
            LabeledObject(names.get(label, IGNORE_LABEL), (0, 0, width, height), counts)
            for label, _, counts in encode_regions(mask.labels, np.ones(IGNORE_INDEX))
        ]

    regions = [region for image in ground_truth.images for region in image.ground_truth]
    listed_names = _read_mask_classes(path if path.is_dir() else path.parent)
    renames = dict.fromkeys(BINARY_MASK_NAMES, listed_names[0]) if len(listed_names) == 1 else {}
    renames |= {f"class {value}": name for value, name in enumerate(listed_names, 1)}
    # Alone, a label map with only background and ignored pixels looks like a binary mask.
    if ignore_region_count > sum(region.name == _IGNORE_VALUE_NAME for region in regions):
        renames[_IGNORE_VALUE_NAME] = IGNORE_LABEL
    for region in regions:
        region.name = renames.get(region.name, region.name)
        region.is_crowd = region.name == IGNORE_LABEL
        ground_truth.ignored_counts["mask regions of 255 or of blended values"] += region.is_crowd
    used_names = sorted({region.name for region in regions if not region.is_crowd})
    ground_truth.classes = list(dict.fromkeys([*listed_names, *used_names]))
    return ground_truth


def _list_mask_files(path: Path) -> list[ImageFile]:
    """Omit the images that lie beside their masks, judging by name suffixes and file formats."""
    files = find_images([path])
    png_stems = {x.path.with_suffix("") for x in files if x.path.suffix.lower() == ".png"}
    lossless_files = [
        file
        for file in files
        if (suffix := file.path.suffix.lower()) not in (".jpg", ".jpeg")
        and (suffix == ".png" or file.path.with_suffix("") not in png_stems)
    ]
    return [x for x in files if _MASK_NAME_SUFFIX.search(x.name)] or lossless_files or files


def _read_mask_file(path: Path, image: LabeledImage) -> ParsedMask:
    # The reader compares a mask with its image, whose pixels are not available here.
    pixels = np.broadcast_to(np.uint8(0), (*image.size, 3))
    return read_raster_mask(path, SupportImage(pixels, f'the image "{image.name}"', 1))


def _read_mask_classes(directory: Path) -> list[str]:
    """Return the names of the values from 1, from a class list in `directory` or its parent."""
    class_list = find_class_list(directory, directory, {})
    names = list(class_list.names.values()) if class_list else []
    return names[1:] if names and names[0].lower().strip("_") == "background" else names
