"""The parameters of the page's requests."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from wsod_fss.annotations.label_values import MAX_CLASSES
from wsod_fss.app.annotation import Annotation, NamedBox, encode_masks, resize_label_map
from wsod_fss.app.images import get_editor_size
from wsod_fss.app.project import Task
from wsod_fss.errors import InputError

ClassName = Annotated[str, Field(min_length=1, max_length=200)]


class TaskQuery(BaseModel):
    """Selects the annotations and predictions of one task."""

    task: Task = "segment"


class GalleryQuery(TaskQuery):
    """Selects a page of images. `search` is a substring of the name."""

    sort: Literal["certainty", "name"] = "certainty"
    filter: Literal["all", "labeled", "unlabeled"] = "all"
    search: str = ""
    page: NonNegativeInt = 0
    current: NonNegativeInt = 0
    """The index of the image in the editor."""


class DirectoryRequest(BaseModel):
    """An image directory to open."""

    path: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class ClassRequest(BaseModel):
    """A class, and its new name if it is renamed."""

    name: ClassName
    new_name: str = ""


class DrawnBox(BaseModel):
    """A box in pixels of the upright image."""

    name: ClassName
    xyxy: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class AnnotationRequest(BaseModel):
    """The editor's boxes, and its mask as row-major (label, length) runs, if it has one."""

    boxes: list[DrawnBox]
    runs: list[tuple[NonNegativeInt, PositiveInt]]
    classes: Annotated[list[ClassName], Field(max_length=MAX_CLASSES)]
    """Label k of `runs` is `classes[k - 1]`."""

    def convert_to_annotation(self, size: tuple[int, int]) -> Annotation:
        """Validate against an image whose (H, W) is `size`, and scale the mask to that size."""
        boxes, masks = [], {}
        for box in self.boxes:
            x1, y1, x2, y2 = np.clip(box.xyxy, 0, size[::-1] * 2).round(1).tolist()
            if x1 >= x2 or y1 >= y2:
                raise InputError(f"the box {list(box.xyxy)} has no area inside the image.")
            boxes.append(NamedBox(box.name, [x1, y1, x2, y2]))
        if self.runs:
            (height, width), (labels, lengths) = get_editor_size(size), zip(*self.runs, strict=True)
            if sum(lengths) != height * width or max(labels) > len(self.classes):
                raise InputError(
                    "the mask does not match the image or its classes. Reload the page."
                )
            label_map = np.repeat(np.array(labels, np.uint8), lengths).reshape(height, width)
            masks = encode_masks(resize_label_map(label_map, size), self.classes)
        return Annotation(size, boxes, masks)


class TagsRequest(BaseModel):
    """An image's (class name, state) pairs: 1 is present and -1 unknown. None removes them."""

    tags: list[tuple[ClassName, Literal[1, -1]]] | None


class TagImportForm(BaseModel):
    """The options of `fit` for reading tags. Without `apply`, the project is not changed."""

    apply: bool = False
    unlisted: Literal["absent", "unknown"] = "absent"
    image_column: str | None = None
    tag_column: list[str] = []
    tag_separator: str | None = None
    negative_tag: list[str] = []
    skip_missing: bool = False


class PredictionRequest(TaskQuery):
    """The task to run, and the images to predict first."""

    first_indices: list[int] = []


class FitRequest(BaseModel):
    """The options of `fit`. With `dry_run`, only the command is returned."""

    epochs: PositiveInt | None = None
    fine_tune: bool = False
    dry_run: bool = False


class ExportRequest(TaskQuery):
    """The formats to write. With `dry_run`, only the command is returned."""

    formats: list[Annotated[str, Field(pattern=r"^[a-z]+$")]] = []
    dry_run: bool = False
