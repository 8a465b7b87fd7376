"""Reading predictions from a COCO file with scores."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from wsod_fss.annotations.readers import ImageAnnotation, ObjectAnnotation
from wsod_fss.annotations.readers.coco_json import parse_coco
from wsod_fss.annotations.readers.documents import parse_compact_json
from wsod_fss.errors import InputError
from wsod_fss.exporters.coco_json import DESCRIPTION
from wsod_fss.exporters.labels import AnnotationKind
from wsod_fss.scoring.objects import LabeledImage, LabeledObject, convert_annotation


@dataclass
class Predictions:
    """The content of a predictions file."""

    path: Path
    kind: AnnotationKind
    classes: list[str]
    """The categories, in the order of the file."""
    images: list[LabeledImage]
    has_masks: bool


def read_predictions(path: Path) -> Predictions:
    """Read a complete COCO file in which every annotation has a `score`."""
    content = parse_compact_json(path)
    annotations = parse_coco(content, path)
    if not annotations.images:
        raise InputError(f"{path}: lists no images. Run `detect` or `segment` again.")
    name, use_count = Counter(image.file_name for image in annotations.images).most_common(1)[0]
    if use_count > 1:
        raise InputError(f'{path}: lists the image "{name}" {use_count} times. Keep one entry.')
    images = list(map(_convert_image, annotations.images))
    kind = _get_annotation_kind(content, [item for image in images for item in image.predictions])
    return Predictions(path, kind, annotations.classes, images, has_masks=kind != "box")


def _convert_image(entry: ImageAnnotation) -> LabeledImage:
    if entry.size is None:
        raise InputError(f'{entry.location}: no "width" and "height". Add them.')
    if entry.tags:
        raise InputError(
            f'{entry.location}: a prediction has no "bbox" or "segmentation". Add one.'
        )
    objects = []
    for annotation in entry.shapes:
        objects.append(convert_annotation(annotation, entry.size))
        objects[-1].score = _parse_score(annotation)
    return LabeledImage(entry.file_name, entry.size, objects, [x for x in objects if x.counts])


def _parse_score(annotation: ObjectAnnotation) -> float:
    score = annotation.raw_geometry.get("score")
    if score is None:
        raise InputError(
            f'{annotation.location}: no "score". Give the predictions first, and the '
            "ground truth as --ground-truth."
        )
    if not (isinstance(score, int | float) and math.isfinite(score)):
        raise InputError(f'{annotation.location}: "score" is {score!r}. Give a finite number.')
    return score


def _get_annotation_kind(content: dict[str, Any], objects: list[LabeledObject]) -> AnnotationKind:
    info = content["info"] if isinstance(content.get("info"), dict) else {}
    if info.get("annotation_kind") in get_args(AnnotationKind):
        return info["annotation_kind"]
    if not objects or not all(item.counts for item in objects):
        return "box"
    # Releases that did not write `annotation_kind` wrote RLE only for the masks of classes.
    is_rle = isinstance(content["annotations"][0]["segmentation"], dict)
    return "class mask" if is_rle and info.get("description") == DESCRIPTION else "instance mask"
