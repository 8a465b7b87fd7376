"""Detection of the annotation format of a file or directory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from wsod_fss.annotations.model_labels import compute_yolo_checksum, read_yolo_checksums
from wsod_fss.annotations.readers import yolo_txt
from wsod_fss.annotations.readers.coco_json import parse_coco
from wsod_fss.annotations.readers.cvat_xml import parse_cvat
from wsod_fss.annotations.readers.documents import parse_compact_json, parse_xml
from wsod_fss.annotations.readers.labelme_json import parse_labelme
from wsod_fss.annotations.readers.structures import AnnotationSet, is_reserved_label
from wsod_fss.annotations.readers.voc_xml import parse_voc
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_text
from wsod_fss.images.discovery import is_hidden

_DOCUMENT_SUFFIXES = (".json", ".xml")
_FORMAT_NAMES = "COCO JSON, LabelMe JSON, VOC XML, CVAT XML or YOLO"


def is_annotation_path(path: Path) -> bool:
    """Return whether `path` is a directory, or a JSON, XML or YAML file.

    A .txt file gives False, as it may be a table; `read_annotations` reads it as YOLO labels.
    """
    return path.suffix.lower() in _DOCUMENT_SUFFIXES + yolo_txt.YAML_SUFFIXES or path.is_dir()


def read_annotations(path: str | os.PathLike) -> AnnotationSet:
    """Read COCO, VOC, CVAT, YOLO or LabelMe annotations, detecting the format from the content.

    No image is opened and no coordinate is parsed, so the tags and object names of a file with
    invalid coordinates are readable.

    Args:
        path: An annotation file, a YOLO `data.yaml`, or a directory, which is searched
            recursively and must hold one format.

    Raises:
        InputError: If a file is malformed, or there are no annotations or several formats.
    """
    path = Path(path)
    if path.is_dir():
        root = path
        if any(child.name == "Annotations" for child in path.glob("*")):  # A VOC year directory.
            root = path / "Annotations"
        parts = _read_directory(root)
    elif path.suffix.lower() in yolo_txt.YAML_SUFFIXES:
        root = path.parent
        if (class_list := yolo_txt.read_class_list(path)) is None:
            raise InputError(f'{path}: no "names". Pass the data.yaml of a YOLO dataset.')
        files = [file for file in _list_files(root) if _is_yolo_file(file)]
        parts = _read_yolo_files(files, root, class_list)
    elif path.suffix.lower() == ".txt":
        root, parts = path.parent, _read_yolo_files([path], path.parent)
    else:
        document = _read_document(path, is_explicit=True)
        root, parts = path.parent, {path: document} if document else {}
    if not parts:
        raise InputError(
            f"{path}: no annotations found. Pass a file or directory in one of these formats: "
            f"{_FORMAT_NAMES}."
        )
    return _merge_files(parts, root)


def _list_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` that are not hidden, visiting each linked directory once."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(
            f"{error.filename}: cannot list ({error.strerror}). Check its permissions."
        )

    visited = set()
    for directory, children, names in os.walk(root, onerror=raise_input_error, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(name for name in children if not is_hidden(name))
        yield from (Path(directory, name) for name in sorted(names) if not is_hidden(name))


def _is_yolo_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and yolo_txt.is_label_file(path)


def _read_directory(root: Path) -> dict[Path, AnnotationSet]:
    files = list(_list_files(root))
    parts = {
        file: document
        for file in files
        if file.suffix.lower() in _DOCUMENT_SUFFIXES and (document := _read_document(file))
    }
    # A YOLO file with the stem of a VOC or LabelMe file is a conversion of it.
    stems = {file.stem for file in parts}
    yolo_files = [file for file in files if file.stem not in stems and _is_yolo_file(file)]
    yolo_parts = _read_yolo_files(yolo_files, root)
    if not parts or any(part.images[0].shapes for part in yolo_parts.values()):
        parts |= yolo_parts
    examples = {part.format_name: file for file, part in reversed(parts.items())}
    if len(examples) > 1:
        formats = ", ".join(f"{name} ({file})" for name, file in sorted(examples.items()))
        raise InputError(
            f"{root}: contains several annotation formats: {formats}. "
            "Pass a file or a directory with one format."
        )
    return parts


def _read_document(path: Path, is_explicit: bool = False) -> AnnotationSet | None:
    """Read an XML or JSON file. Return None if it is not in an annotation format.

    A COCO file that lacks a section, such as a captions file, is an error only if `is_explicit`.
    """
    if path.suffix.lower() == ".xml":
        root = parse_xml(path)
        parse = {"annotation": parse_voc, "annotations": parse_cvat}.get(root.tag)
        return parse(root, path) if parse else None
    content = parse_compact_json(path)
    keys = content.keys() if isinstance(content, dict) else set()
    if "shapes" in keys:
        return parse_labelme(content, path)
    if len(keys & {"images", "categories", "annotations"}) >= (1 if is_explicit else 3):
        return parse_coco(content, path)
    return None


def _read_yolo_files(
    files: Sequence[Path], root: Path, class_list: yolo_txt.ClassList | None = None
) -> dict[Path, AnnotationSet]:
    cache: dict[Path, yolo_txt.ClassList | None] = {}
    class_lists: dict[Path, yolo_txt.ClassList | None] = {}
    checksums: dict[Path, set[str]] = {}
    parts = {}
    for file in files:
        is_new_directory = file.parent not in class_lists
        if is_new_directory:
            checksums[file.parent] = read_yolo_checksums(file.parent)
            class_lists[file.parent] = class_list or yolo_txt.find_class_list(
                file.parent, root, cache
            )
        file_class_list = class_lists[file.parent]
        parts[file] = yolo_txt.parse_yolo(file, file_class_list)
        if exported := checksums[file.parent]:
            checksum = compute_yolo_checksum(file, read_text(file))
            parts[file].images[0].is_model_labeled = checksum in exported
        if is_new_directory and file_class_list:
            parts[file].classes = list(file_class_list.names.values())
    return parts


def _merge_files(parts: dict[Path, AnnotationSet], root: Path) -> AnnotationSet:
    images = []
    source_files: dict[str, Path] = {}
    for file, part in parts.items():
        relative_path = PurePosixPath(*file.parts[len(root.parts) :])
        for image in part.images:
            image.path_names = _get_path_names(relative_path, part.format_name, image.file_name)
            name = image.name_candidates[0]
            if (other_file := source_files.setdefault(name, file)) != file:
                raise InputError(
                    f'{other_file} and {file} both annotate the image "{image.file_name}". '
                    "Pass one of these files."
                )
        images += part.images
    names = dict.fromkeys(name for part in parts.values() for name in part.classes)
    for image in images:
        names.update(dict.fromkeys([*image.tags, *(shape.name for shape in image.shapes)]))
    classes = [name for name in names if name and not is_reserved_label(name)]
    return AnnotationSet(next(iter(parts.values())).format_name, classes, images)


def _get_path_names(relative_path: PurePosixPath, format_name: str, file_name: str) -> list[str]:
    """Return the image paths that an annotation file's path within the root implies."""
    directories = list(relative_path.parts[:-1])
    if format_name in ("COCO", "CVAT"):
        return ["/".join([*directories, file_name])] if directories else []
    if format_name == "YOLO" and "labels" in directories:
        # The first `labels` mirrors `images`.
        index = directories.index("labels")
        before, after = directories[:index], [*directories[index + 1 :], relative_path.stem]
        return ["/".join([*before, "images", *after]), "/".join([*before, *after])]
    return ["/".join([*directories, relative_path.stem])]
