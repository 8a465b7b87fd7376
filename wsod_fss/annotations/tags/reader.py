"""Reading image-level tags from class directories, a table or annotation files."""

import os
from collections.abc import Sequence
from pathlib import Path

from wsod_fss.annotations.box_labels import add_boxes
from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.annotations.readers import is_annotation_path, read_annotations
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.annotations.tags.builder import TagTableBuilder
from wsod_fss.annotations.tags.directories import read_class_directories
from wsod_fss.annotations.tags.tables import TagTableReader
from wsod_fss.errors import InputError
from wsod_fss.images.discovery import find_images
from wsod_fss.images.name_index import ImageNameIndex


def read_tags(
    root: str | os.PathLike,
    tags_path: str | os.PathLike | None = None,
    *,
    boxes: str | os.PathLike | None = None,
    unlisted: str = "absent",
    image_column: str | int | None = None,
    tag_column: str | int | Sequence[str | int] = (),
    tag_separator: str | None = None,
    negative_tag: str | Sequence[str] = (),
    skip_missing: bool = False,
    exclude: str | Sequence[str] = (),
    exclude_paths: Sequence[Path] = (),
) -> TagTable:
    """Read the tags of the images under `root` from `tags_path`, or else from their directories.

    With `boxes` and no `tags_path`, every tag of an image that `boxes` does not list is unknown.
    `exclude_paths` are paths to omit. The other keywords are `fit`'s options; see docs/tags.md.
    """
    if unlisted not in ("absent", "unknown"):
        raise InputError(f'unlisted is "{unlisted}". Use "absent" or "unknown".')
    root, source, tag_columns = Path(root), Path(tags_path or root), _to_list(tag_column)
    is_table = bool(tags_path) and not is_annotation_path(source)
    if not is_table and (image_column or tag_columns or tag_separator):
        raise InputError("--image-column, --tag-column and --tag-separator need a table as --tags.")
    has_names = bool(tags_path or boxes)
    images = find_images([root], exclude_paths, _to_list(exclude), list_aliases=not has_names)
    all_images = find_images([root], exclude_paths) if has_names and exclude else images
    name_index = ImageNameIndex(images, root, all_images, skip_missing)
    builder = TagTableBuilder(images, source, _to_list(negative_tag))
    if is_table:
        reader = TagTableReader(builder, name_index, str(image_column or ""))
        reader.read_tags(tag_columns, tag_separator)
    elif tags_path:
        _read_annotation_tags(builder, name_index)
    elif boxes:
        builder.is_listed[:] = True
    else:
        read_class_directories(builder)
    omitted = [image.name for index, image in enumerate(images) if not builder.is_listed[index]]
    builder.add_note("omitted images without an entry", omitted if tags_path else [])
    builder.add_note("skipped entries without an image", name_index.missing_names)
    table = builder.build_table(ABSENT if unlisted == "absent" else UNKNOWN)
    if boxes:
        box_name_index = ImageNameIndex(images, root, all_images, skip_missing)
        table = add_boxes(table, Path(boxes), box_name_index)
    if not (table.tags == PRESENT).any():
        raise InputError(f"{source}: no image has a tag. Give tags by class directory or --tags.")
    return table


def _to_list(value: str | int | Sequence[str | int]) -> list[str]:
    return [str(value)] if isinstance(value, str | int) else list(map(str, value or ()))


def _read_annotation_tags(builder: TagTableBuilder, name_index: ImageNameIndex) -> None:
    annotations, used_names = read_annotations(builder.source), set()
    for entry in annotations.images:
        if (index := name_index.resolve_entry(entry)) is not None:
            builder.is_listed[index] = True
            # As in VOC's image sets, a class with only difficult objects is unknown.
            states = [(o.name, UNKNOWN if o.is_difficult else PRESENT) for o in entry.objects]
            states += [(n, PRESENT) for n in entry.tags] + [(n, ABSENT) for n in entry.absent_tags]
            for name, state in states:
                builder.add_tag(index, builder.register_class(name), state)
                used_names.add(name)
    builder.add_note("omitted unused classes", sorted(set(annotations.classes) - used_names))
