"""The `wsod-fss` arguments that apply the command line to a project's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wsod_fss import __version__
from wsod_fss.app.images import ImageCollection
from wsod_fss.app.project import Project, Task
from wsod_fss.app.tag_file import NEGATIVE_TAG, TAG_SEPARATOR
from wsod_fss.errors import InputError
from wsod_fss.fileio.hashing import hash_file_cached, hash_json


class Supports(NamedTuple):
    """The (image, COCO file) pairs, and the negative images."""

    shots: list[tuple[Path, Path]]
    negatives: list[Path]

    def compute_hash(self) -> str:
        """Return a hash that changes with the supports' names and annotations."""
        shots = [(str(image), hash_file_cached(path)) for image, path in self.shots]
        return hash_json([shots, list(map(str, self.negatives))])


def list_supports(project: Project, images: ImageCollection) -> Supports:
    """Return the supports and negatives of the images that still exist."""
    supports = Supports([], [])
    for name, annotation in project.read_annotations("segment").items():
        if name in images.indices and annotation.class_names:
            supports.shots.append((images.root / name, project.get_support_path(name)))
        elif name in images.indices:
            supports.negatives.append(images.root / name)
    return supports


def require_supports(project: Project, images: ImageCollection) -> Supports:
    """Like `list_supports`, but raise `InputError` if there is no shot."""
    if not (supports := list_supports(project, images)).shots:
        raise InputError("there is no support yet. Draw a box or paint a mask on an image.")
    return supports


def require_model(project: Project) -> Path:
    """Return the latest detector, or raise `InputError` if there is none."""
    if not (model := project.find_latest_model()):
        raise InputError("there is no detector yet. Tag some images, then fit one.")
    return model


def build_fit_arguments(
    project: Project, images: ImageCollection, epochs: int | None, fine_tune: bool
) -> list[str]:
    """Return the arguments that train the next model, from the latest one if `fine_tune`."""
    tags, boxes = project.read_tags(), project.read_annotations("detect")
    if not tags and not boxes:
        raise InputError("no image has tags or boxes yet. Tag some images, or load a tag file.")
    arguments = ["fit", str(images.root)]
    if tags:
        arguments += ["--tags", str(project.tags_path), "--tag-separator", TAG_SEPARATOR]
        arguments += ["--negative-tag", NEGATIVE_TAG]
    if boxes:
        arguments += ["--boxes", str(project.boxes_path)]
    if not {*tags, *boxes} <= images.indices.keys():
        arguments += ["--skip-missing"]
    if fine_tune:
        arguments += ["--init", str(require_model(project))]
    if epochs:
        arguments += ["--epochs", str(epochs)]
    return [*arguments, "--out", str(project.get_next_model_path())]


def build_export_arguments(
    project: Project,
    images: ImageCollection,
    task: Task,
    formats: Sequence[str],
    inference_arguments: Sequence[str],
) -> list[str]:
    """Return the arguments that label every image. The last one is the output directory.

    Its name depends on the settings, so that a repeated export resumes and a changed one does not
    replace it.
    """
    arguments = [task, str(images.root), *inference_arguments]
    if task == "segment":
        supports = require_supports(project, images)
        for image, path in supports.shots:
            arguments += ["--support", str(image), str(path)]
        for image in supports.negatives:
            arguments += ["--negative", str(image)]
        arguments += ["--instances"]
        version = supports.compute_hash()
    else:
        model = require_model(project)
        arguments += ["--model", str(model)]
        version = str(model.stat().st_mtime_ns)
    directory_name = f"{task}-{hash_json([arguments, version, __version__])[:8]}"
    if formats:
        arguments += ["--format", ",".join(formats)]
    return [*arguments, "--out", str(project.root / "exports" / directory_name)]
