"""One reader for each annotation format: COCO, VOC, CVAT, YOLO and LabelMe."""

from wsod_fss.annotations.readers.dispatch import is_annotation_path, read_annotations
from wsod_fss.annotations.readers.structures import (
    AnnotationSet,
    ImageAnnotation,
    ObjectAnnotation,
)

__all__ = [
    "AnnotationSet",
    "ImageAnnotation",
    "ObjectAnnotation",
    "is_annotation_path",
    "read_annotations",
]
