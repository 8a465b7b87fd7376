"""The format-independent result of reading annotation files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.annotations.readers.geometry import Box, MaskPatch, Shape, Size, rasterize_box
from wsod_fss.errors import InputError

DEFAULT_CLASS_NAME = "object"
IGNORE_LABEL = "__ignore__"
BACKGROUND_LABELS = frozenset({"_background_", "__background__"})


@dataclass(slots=True)
class ObjectAnnotation:
    """One labeled shape. Its coordinates are parsed on demand, so its name is always readable.

    Every method takes the image's (H, W), and raises `InputError` for invalid coordinates.

    Attributes:
        name: The class name, after `normalize_name`.
        path: The annotation file.
        position: The position in that file for messages, such as "line 3".
        raw_geometry: The coordinates as the format stores them.
        shape_parser: Converts `raw_geometry` and the image size to a `Shape`.
        is_difficult: VOC's `difficult` flag.
        is_crowd: COCO's `iscrowd` flag; False for CVAT's brush masks, which set it too.
        z_order: A higher value is in front. Always 0 in formats without a drawing order.
    """

    name: str
    path: Path
    position: str
    raw_geometry: Any
    shape_parser: Callable[[Any, Size], Shape]
    is_difficult: bool = False
    is_crowd: bool = False
    z_order: int = 0

    @property
    def location(self) -> str:
        """The file and the position in it, as the prefix of an error message."""
        return f"{self.path}, {self.position}"

    def parse_shape(self, size: Size) -> Shape:
        """Parse and validate the coordinates."""
        with convert_geometry_errors(self.location):
            return self.shape_parser(self.raw_geometry, size)

    def get_box(self, size: Size) -> Box:
        """Return the xyxy box in continuous 0-based pixels, not clipped to the image."""
        return self.parse_shape(size).box

    def rasterize_patch(self, size: Size) -> MaskPatch:
        """Return the mask, cropped to its extent. A shape without a mask fills its box."""
        shape = self.parse_shape(size)
        with convert_geometry_errors(self.location):
            return shape.rasterize(size) if shape.rasterize else rasterize_box(shape.box, size)

    def rasterize_mask(self, size: Size) -> np.ndarray:
        """Return the (H, W) bool mask. A shape without a mask fills its box."""
        mask, patch = np.zeros(size, bool), self.rasterize_patch(size)
        mask[patch.slices] = patch.pixels
        return mask


@dataclass(slots=True)
class ImageAnnotation:
    """The annotations of one image.

    Attributes:
        file_name: The image name that the file declares, which may lack an extension. For YOLO,
            the label file's stem.
        location: The file, and the entry in it, as the prefix of an error message.
        size: The declared (H, W), or None.
        shapes: Every labeled shape in file order, including background and ignore regions.
        tags: Image-level classes that are present (CVAT tags, LabelMe flags that are true).
        absent_tags: Image-level classes that are explicitly absent (LabelMe flags that are false).
        path_names: Relative image paths that follow from the annotation file's own path.
        is_model_labeled: The shapes are an export of `detect` or `segment` that nobody edited.
    """

    file_name: str
    location: str
    size: Size | None = None
    shapes: Sequence[ObjectAnnotation] = ()
    tags: Sequence[str] = ()
    absent_tags: Sequence[str] = ()
    path_names: Sequence[str] = ()
    is_model_labeled: bool = False

    @property
    def objects(self) -> list[ObjectAnnotation]:
        """The shapes that belong to a class: all but `__ignore__` and `_background_` regions."""
        return [shape for shape in self.shapes if not is_reserved_label(shape.name)]

    @property
    def name_candidates(self) -> list[str]:
        """Names to look the image up by, most reliable first; use the first with a unique match.

        `file_name` is last, because it becomes stale when an image and its annotation file are
        renamed together.
        """
        return list(dict.fromkeys([*self.path_names, self.file_name]))


@dataclass(slots=True)
class AnnotationSet:
    """The annotations of a file or directory.

    Attributes:
        format_name: "COCO", "VOC", "CVAT", "YOLO" or "LabelMe".
        classes: The declared classes in their order, even if unused, then the other classes in
            order of first use.
        images: One entry for each listed image, including images without objects.
    """

    format_name: str
    classes: list[str]
    images: list[ImageAnnotation]


def is_reserved_label(name: str) -> bool:
    """Return whether `name` marks an ignore or background region instead of a class."""
    return name.lower() == IGNORE_LABEL or name.lower() in BACKGROUND_LABELS


def parse_declared_size(height: Any, width: Any) -> Size | None:
    """Return (H, W), or None if either value is missing, zero or not a number."""
    try:
        size = round(float(height)), round(float(width))
    except (OverflowError, TypeError, ValueError):
        return None
    return size if min(size) > 0 else None


@contextmanager
def convert_geometry_errors(location: str) -> Iterator[None]:
    """Convert the exceptions that malformed coordinates cause to an `InputError`."""
    try:
        yield
    except (ArithmeticError, LookupError, OSError, TypeError, ValueError) as error:
        cause = f"missing field {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{location}: malformed shape ({cause}). Correct it or export the annotations again."
        ) from None
