"""The labels that a detector trains on: tags, and the boxes of fully annotated images."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from wsod_fss.images.discovery import ImageFile


class LabeledBox(NamedTuple):
    """A ground-truth box, as xyxy fractions of the image's size.

    An ignored box is neither an object nor background; without a `name`, for every class.
    """

    name: str
    xyxy: tuple[float, ...]
    is_ignored: bool


@dataclass(frozen=True)
class TagTable:
    """`tags` is int8 (num_images, num_classes): 1 present, 0 absent, -1 unknown.

    `boxes` has an entry for each fully annotated image.
    """

    classes: list[str]
    images: list[ImageFile]
    tags: np.ndarray
    notes: list[str]
    boxes: dict[ImageFile, list[LabeledBox]] = field(default_factory=dict)

    @property
    def is_annotated(self) -> np.ndarray:
        """(num_images,) bool: whether `boxes` has an entry for the image."""
        return np.array([image in self.boxes for image in self.images])

    def select_rows(self, rows: np.ndarray) -> "TagTable":
        """Return the table of the images at the indices `rows`."""
        return replace(self, images=[self.images[row] for row in rows], tags=self.tags[rows])
