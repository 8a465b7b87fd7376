"""Reading tags from class directories."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np

from wsod_fss.annotations.tags.builder import TagTableBuilder
from wsod_fss.errors import InputError
from wsod_fss.fileio.hashing import hash_file_cached
from wsod_fss.images.decoding import read_image
from wsod_fss.images.discovery import ImageFile, resolve_path

_SPLIT_WORD = "train(ing|val)?|val(id|idation)?|test(ing)?|dev|eval"
_SPLIT_NAME = re.compile(rf"(?<![a-z])(?i:({_SPLIT_WORD})(set|data|images)?)(?![a-z])")
_MASK_WORD = re.compile(r"(?<![a-z])(mask|seg|segmentation|label|gt|annotation)s?(?![a-z])")


def read_class_directories(builder: TagTableBuilder) -> None:
    """Tag each image with its directory in `builder.source`, or in a split directory there."""
    root, images, real_root = builder.source, builder.images, resolve_path(builder.source)
    paths = [image.name.split("/") for image in images]
    depth = _find_class_depth(str(root), [parts for parts in paths if len(parts) > 1])
    indices = [index for index, parts in enumerate(paths) if len(parts) > depth + 1]
    _check_no_masks(str(root), [images[index] for index in indices])
    # Of identical files, the first is kept, so symlinks sort last.
    indices.sort(key=lambda i: resolve_path(images[i].path) != real_root / images[i].name)
    sizes = [i.path.stat().st_size if os.access(i.path, os.R_OK) else 0 for i in images]
    size_counts, originals = Counter(sizes), dict[object, tuple[int, str]]()
    for index in indices:
        key, size = builder.register_class(paths[index][depth]), sizes[index]
        content = hash_file_cached(images[index].path) if size and size_counts[size] > 1 else index
        original, original_key = originals.setdefault(content, (index, key))
        if bool(key) != bool(original_key):
            names = f"{images[original].name} and {images[index].name}"
            raise InputError(f"{root}: {names} are identical, but one is negative. Remove one.")
        builder.is_listed[original] = True
        builder.add_tag(original, key)
    duplicates = [images[index].name for index in indices if not builder.is_listed[index]]
    builder.add_note("merged these duplicates, with their tags, into the originals", duplicates)
    unfiled = ["/".join(parts) for parts in paths if len(parts) <= depth + 1]
    builder.add_note('omitted images outside class directories (negatives go in "none/")', unfiled)


def _find_class_depth(root: str, paths: list[list[str]]) -> int:
    """Return 1 if the top-level directories are splits, and 0 if they are classes."""
    children: dict[str, set[str]] = defaultdict(set)
    for parts in paths:
        children[parts[0]].update(parts[1:-1][:1])
    splits = sorted(filter(_SPLIT_NAME.search, children))
    others = sorted(name for name in children if name not in splits or not children[name])
    if others and (len(splits) > 1 or any(len(children[name]) > 1 for name in splits)):
        raise InputError(
            f"{root}: the names {splits[:5]} suggest splits, but {others[:5]} are not splits with "
            "class directories. Omit those with --exclude, pass --tags, or rename the classes."
        )
    return int(bool(splits) and not others)


def _check_no_masks(root: str, images: list[ImageFile]) -> None:
    """Raise for a lossless file of flat colors whose name is derived from another image's."""
    first_images: dict[tuple[str, ...], ImageFile] = {}
    lossless = {i for i in images if re.search(r"(?i)\.(png|bmp|gif|tiff?)$", i.name)}
    for i in sorted(images, key=lambda i: (len(_MASK_WORD.findall(i.name.lower())), i in lossless)):
        stem = _MASK_WORD.sub("", re.sub(r"(?<![^/])(image|img)s?/|\.\w+$", "", i.name.lower()))
        first, flat_ratio = first_images.setdefault(tuple(re.findall(r"[^\W_]+", stem)), i), 0.0
        with suppress(InputError):  # `fit` reports unreadable files later.
            if first != i and i in lossless:
                flat_ratio = (np.diff(read_image(i.path), axis=1) == 0).mean()
        if flat_ratio > 0.8:
            raise InputError(
                f"{root}: {i.name} appears to be the mask of {first.name}. Omit masks with "
                "--exclude GLOB, such as '*.png' or '*_mask.*', or rename the file."
            )
