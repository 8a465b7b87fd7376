"""The images of a project, and their reduced copies for the page."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from wsod_fss.app.annotation import Annotation
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_reduced_image
from wsod_fss.images.discovery import find_images, resolve_path
from wsod_fss.images.drawing import downscale_image, draw_boxes, draw_mask
from wsod_fss.jobs.output_directory import find_output_directories

THUMBNAIL_SIDE = 320
EDITOR_SIDE = 4096
"""The long side, in pixels, to which the editor reduces a larger image and its mask."""


class ImageCollection:
    """The images under `root`, sorted by name. Requests refer to them by index, never by path."""

    def __init__(self, root: Path, exclude: Sequence[Path]) -> None:
        if root.is_file():
            raise InputError(f"{root}: is a file. Give the directory that contains the images.")
        files = find_images([root], [*exclude, *find_output_directories([root])])
        self.root = resolve_path(root)
        self.names = [file.name for file in files]
        self.indices = {name: index for index, name in enumerate(self.names)}

    def get_path(self, index: int) -> Path:
        """Return an image's path. Raise `InputError` if a symlink leads outside `root`."""
        path = self.root / self.names[index]
        if not resolve_path(path).is_relative_to(self.root):
            raise InputError(
                f"{path}: is a symlink to a file outside {self.root}, which the app does not "
                "serve. Open a directory that contains the file."
            )
        return path

    def read_editor_image(self, index: int) -> np.ndarray:
        """Return the upright (h, w, 3) RGB image, of at most `EDITOR_SIDE` px per side."""
        rgb, _ = read_reduced_image(self.get_path(index), EDITOR_SIDE)
        return downscale_image(rgb, EDITOR_SIDE)

    def draw_thumbnail(
        self, index: int, annotation: Annotation | None, classes: list[str]
    ) -> np.ndarray:
        """Return an (h, w, 3) RGB thumbnail, with `annotation` in the colors of `classes`."""
        path = self.get_path(index)
        rgb = _read_thumbnail(path, path.stat().st_mtime_ns if path.exists() else 0)
        if annotation and annotation.masks:
            rgb = draw_mask(rgb, annotation.decode_label_map(classes, rgb.shape[:2]))
        if annotation and annotation.boxes:
            scale = max(rgb.shape[:2]) / max(annotation.size)
            boxes = np.array([box.xyxy for box in annotation.boxes]) * scale
            labels = [classes.index(box.name) for box in annotation.boxes]
            rgb = draw_boxes(rgb, boxes, [""] * len(labels), labels)
        return rgb


def get_editor_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (h, w) of the editor's mask for an image whose (H, W) is `size`."""
    scale = min(1, EDITOR_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@lru_cache(maxsize=256)
def _read_thumbnail(path: Path, modification_time: int) -> np.ndarray:
    return downscale_image(read_reduced_image(path, THUMBNAIL_SIDE)[0], THUMBNAIL_SIDE)
