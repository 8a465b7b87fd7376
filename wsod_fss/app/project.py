"""The project directory. Every change is written at once, and atomically."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from wsod_fss.annotations.label_values import MAX_CLASSES, UNKNOWN
from wsod_fss.annotations.readers.structures import is_reserved_label
from wsod_fss.annotations.tags.builder import TagTableBuilder, get_tag_key
from wsod_fss.annotations.tags.cells import FLAG_STATES
from wsod_fss.app.annotation import Annotation, format_coco, read_coco
from wsod_fss.app.images import ImageCollection
from wsod_fss.app.tag_file import NEGATIVE_TAG, ImageTags, format_tag_file, read_tag_file
from wsod_fss.errors import InputError
from wsod_fss.exporters.stems import truncate_stem
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import read_stat_signature
from wsod_fss.fileio.text import escape_unprintable, normalize_name, read_json
from wsod_fss.images.discovery import resolve_path
from wsod_fss.jobs.output_directory import check_directory_empty
from wsod_fss.serialization.model_directory import METADATA_FILENAME

Task = Literal["segment", "detect"]

FORMAT_VERSION = 1
_LOCK_FILENAME = ".lock"


class Project:
    """The annotations, models and exports of one image directory. It is not thread-safe.

    The files are the only state: one that another program changed is read again before use.

    Args:
        root: A new or empty directory, or that of an earlier session.
        image_directory: By default that of the earlier session, if any.
    """

    def __init__(self, root: Path, image_directory: Path | None = None) -> None:
        self.root = resolve_path(root)
        self.tags_path, self.boxes_path = self.root / "tags.csv", self.root / "boxes.json"
        self.images: ImageCollection | None = None
        self._metadata_path = self.root / "project.json"
        self._parsed_files: dict[Path, tuple[list[int], Any]] = {}
        if not self._metadata_path.exists() and not (self.root / _LOCK_FILENAME).exists():
            try:
                check_directory_empty(root)
            except InputError as error:
                raise InputError(str(error).replace("--out", "--project")) from None
        image_directory = image_directory or self._read_metadata()["images"]
        # Listed first, so that a mistyped path creates no project directory.
        images = image_directory and self._list_images(Path(image_directory))
        self.root.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.root / _LOCK_FILENAME, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"{root}: another app is using this project. Stop it, or give another --project."
            ) from None
        try:
            if images:
                self._attach_images(images)
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        """Release the project for another process."""
        self._lock.release()

    def open_images(self, directory: Path) -> None:
        """Set the image directory of a project that has none."""
        if self.images:
            raise InputError(f"this project is for {self.images.root}. Use another --project.")
        self._attach_images(self._list_images(directory))

    def read_classes(self) -> list[str]:
        """Return the class names in order of creation, then any others that the files use."""
        return list(dict.fromkeys([*self._read_metadata()["classes"], *self._list_used_classes()]))

    def add_classes(self, names: Iterable[str]) -> dict[str, str]:
        """Add the classes that are new, and map each of `names` to the project's spelling."""
        classes = self.read_classes()
        by_key = {get_tag_key(name): name for name in classes}
        spellings = {n: by_key.setdefault(get_tag_key(n), _parse_class_name(n)) for n in names}
        classes = list(dict.fromkeys([*classes, *spellings.values()]))
        if len(classes) > MAX_CLASSES:
            raise InputError(f"{len(classes)} classes, over the limit of {MAX_CLASSES}.")
        self._write_metadata(classes=classes)
        return spellings

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class in every file. Existing models keep the old name."""
        classes, new_name = self.read_classes(), _parse_class_name(new_name)
        if get_tag_key(new_name) in {get_tag_key(name) for name in classes if name != old_name}:
            raise InputError(f'the class "{new_name}" exists. Choose another name.')
        task: Task
        for task in ("segment", "detect"):
            renamed: dict[str, Annotation | None] = {
                image_name: annotation.rename_class(old_name, new_name)
                for image_name, annotation in self.read_annotations(task).items()
                if old_name in annotation.class_names
            }
            self.update_annotations(task, renamed)
        names = {old_name: new_name}
        tags = {
            image_name: {names.get(name, name): state for name, state in states.items()}
            for image_name, states in self.read_tags().items()
        }
        self._update_file(self.tags_path, read_tag_file, format_tag_file, tags)
        self._write_metadata(classes=[names.get(name, name) for name in classes])

    def remove_class(self, name: str) -> None:
        """Remove a class that no annotation or tag uses."""
        if name in self._list_used_classes():
            raise InputError(f'the class "{name}" is in use. Remove its annotations first.')
        self._write_metadata(classes=[other for other in self.read_classes() if other != name])

    def get_support_path(self, image_name: str) -> Path:
        """Return the COCO file of one support image."""
        return self.root / "supports" / f"{truncate_stem(image_name)}.json"

    def read_annotations(self, task: Task) -> dict[str, Annotation]:
        """Return the supports and negatives, or the drawn boxes, keyed by image name."""
        if task == "detect":
            return self._read_file(self.boxes_path, read_coco, {})
        return {
            image_name: annotation
            for path in sorted(self.root.glob("supports/**/[!.]*.json"))
            for image_name, annotation in self._read_file(path, read_coco, {}).items()
            if path == self.get_support_path(image_name)  # Not a user's backup copy.
        }

    def update_annotations(self, task: Task, changes: dict[str, Annotation | None]) -> None:
        """Replace the annotation of each image in `changes`. None removes it."""
        if task == "detect":
            self._update_file(self.boxes_path, read_coco, format_coco, changes)
            return
        for name, annotation in changes.items():
            self._update_file(
                self.get_support_path(name), read_coco, format_coco, {name: annotation}
            )

    def read_tags(self) -> dict[str, ImageTags]:
        """Return the tags, keyed by image name."""
        return self._read_file(self.tags_path, read_tag_file, {})

    def update_tags(self, changes: Mapping[str, ImageTags | None]) -> None:
        """Replace the tags of each image in `changes`, adding new classes. None removes them."""
        for name in changes:
            if name != escape_unprintable(name):
                raise InputError(
                    f"{escape_unprintable(name)}: tags.csv cannot hold this name. Rename it."
                )
        spellings = self.add_classes(sorted({n for tags in changes.values() for n in tags or ()}))
        respelled = {
            image_name: tags and {spellings[name]: state for name, state in tags.items()}
            for image_name, tags in changes.items()
        }
        self._update_file(self.tags_path, read_tag_file, format_tag_file, respelled)

    def find_latest_model(self) -> Path | None:
        """Return the directory of the last detector that `fit` completed, if any."""
        paths = self.root.glob(f"models/[0-9][0-9][0-9]/{METADATA_FILENAME}")
        return max((path.parent for path in paths), default=None)

    def get_next_model_path(self) -> Path:
        """Return the first unused model directory after the latest model."""
        latest = self.find_latest_model()
        number = int(latest.name) + 1 if latest else 1
        while os.path.lexists(path := self.root / "models" / f"{number:03d}"):
            number += 1
        return path

    def _list_images(self, directory: Path) -> ImageCollection:
        if resolve_path(directory).is_relative_to(self.root):
            raise InputError(f"{directory}: is inside the project. Give another --project.")
        return ImageCollection(directory, [self.root])

    def _attach_images(self, images: ImageCollection) -> None:
        previous = self._read_metadata()["images"]
        names = {*self.read_tags(), *self.read_annotations("segment")}
        names |= {*self.read_annotations("detect")}
        if names and previous and Path(previous) != images.root:
            was_moved = not Path(previous).exists() and names <= images.indices.keys()
            if not was_moved:
                raise InputError(
                    f"{self.root}: contains the annotations of {previous}. "
                    f"Give another --project for {images.root}."
                )
        self._write_metadata(images=str(images.root))
        self.images = images

    def _list_used_classes(self) -> list[str]:
        names = {name for states in self.read_tags().values() for name in states}
        for annotations in (self.read_annotations("segment"), self.read_annotations("detect")):
            names.update(name for item in annotations.values() for name in item.class_names)
        return sorted(names)

    def _read_metadata(self) -> dict[str, Any]:
        default: dict = {"format_version": FORMAT_VERSION, "images": None, "classes": []}
        metadata = self._read_file(self._metadata_path, read_json, default)
        if not (
            isinstance(metadata, dict)
            and metadata.keys() == default.keys()
            and metadata["format_version"] == FORMAT_VERSION
        ):
            raise InputError(
                f"{self._metadata_path}: not a project of format {FORMAT_VERSION}. "
                "Give another --project."
            )
        return metadata

    def _write_metadata(self, **changes: Any) -> None:
        write_atomically(self._metadata_path, json.dumps(self._read_metadata() | changes, indent=2))

    def _read_file(self, path: Path, read: Callable[[Path], Any], default: Any) -> Any:
        if not path.exists():
            return default
        signature = read_stat_signature(path)
        if path not in self._parsed_files or self._parsed_files[path][0] != signature:
            self._parsed_files[path] = signature, read(path)
        return self._parsed_files[path][1]

    def _update_file(
        self,
        path: Path,
        read: Callable[[Path], dict],
        format_content: Callable[[dict], str],
        changes: dict[str, Any],
    ) -> None:
        if not changes:
            return
        merged = self._read_file(path, read, {}) | changes
        if content := {name: value for name, value in merged.items() if value is not None}:
            write_atomically(path, format_content(content))
            self._parsed_files[path] = read_stat_signature(path), content
        else:
            path.unlink(missing_ok=True)


def _parse_class_name(text: str) -> str:
    """Normalize a name, and refuse one that the tag or mask readers would not keep as a class."""
    name = escape_unprintable(normalize_name(text))
    key = TagTableBuilder([], Path(), [NEGATIVE_TAG]).register_class(name)
    if FLAG_STATES.get(key) == UNKNOWN or key == "background" or is_reserved_label(name):
        raise InputError(f'"{name}" means no object or a missing value. Choose another class name.')
    return name
