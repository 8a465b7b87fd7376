"""The images, splits and metadata that make YOLO label files an Ultralytics dataset."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from PIL import Image

from wsod_fss.exporters.stems import truncate_stem
from wsod_fss.fileio.atomic import encode_text
from wsod_fss.fileio.hashing import hash_json
from wsod_fss.images.decoding import JPEG_FORMATS, open_image, read_exif_orientation, read_image

VALIDATION_INTERVAL = 5
"""One image in this many is a validation image."""
SPLIT_SEED = 0

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".hif", ".avif")
_PNG_BIT_DEPTH_OFFSET = 24
# A split file has one UTF-8 path per line, and Ultralytics substitutes every "./" in it.
_UNLISTABLE_CHARACTERS = re.compile("[\x00-\x1f\x85\u2028\u2029\ud800-\udfff\\\\]|[.](?=/)")


def get_yolo_stem(stem: str) -> str:
    """Adapt an output stem to Ultralytics, keeping distinct stems distinct."""
    # A label's path is its image's path with the last "/images/" replaced by "/labels/".
    adapted = re.sub(r"(?<![^/])(images_*)(?=/)", r"\1_", stem, flags=re.IGNORECASE)
    adapted, replacement_count = _UNLISTABLE_CHARACTERS.subn("_", adapted)
    return truncate_stem(f"{adapted}~{hash_json(stem)[:12]}") if replacement_count else adapted


def is_linkable(path: Path) -> bool:
    """Whether Ultralytics reads the file as `read_image` does, and leaves it unmodified."""
    suffix = path.suffix.lower()
    if suffix not in (".jpg", ".jpeg", ".png", ".bmp", ".webp"):
        return False
    with open_image(path) as image, path.open("rb") as file:
        if image.mode not in ("RGB", "L", "P") or image.has_transparency_data:
            return False
        if image.format in JPEG_FORMATS:
            # Ultralytics re-encodes, in place and through a link, a JPEG with trailing data.
            file.seek(-2, os.SEEK_END)
            return file.read() == b"\xff\xd9"
        if image.format == "PNG" and file.read(32)[_PNG_BIT_DEPTH_OFFSET] > 8:
            return False
        return image.format in ("PNG", "BMP", "WEBP") and read_exif_orientation(image) == 1


def convert_image(path: Path) -> tuple[str, bytes]:
    """Return the extension and content of an upright 8-bit RGB copy of an image file."""
    image, file = Image.fromarray(read_image(path)), io.BytesIO()
    if path.suffix.lower() in _LOSSY_SUFFIXES:
        image.save(file, "JPEG", quality=95)
        return ".jpg", file.getvalue()
    image.save(file, "PNG", compress_level=1)
    return ".png", file.getvalue()


def split_dataset(has_objects: Mapping[str, bool]) -> dict[str, list[str]]:
    """Split image paths into "train" and "val", stratified by whether the image has objects."""
    # Systematic sampling from a seeded order that lists the images with objects first. It starts
    # at the second image, so that both splits have objects if two images do.
    paths = sorted(has_objects, key=lambda p: (not has_objects[p], hash_json([SPLIT_SEED, p])))
    # Ultralytics needs both splits, so a single image is in both.
    validation_paths = paths[1::VALIDATION_INTERVAL] or paths
    train_paths = [path for i, path in enumerate(paths) if i % VALIDATION_INTERVAL != 1]
    return {"train": train_paths, "val": validation_paths}


def format_yolo_metadata(names: Sequence[str], has_objects: Mapping[str, bool]) -> dict[str, str]:
    """Return the text of each dataset-level file, by file name.

    The keys of `has_objects` are the image paths, relative to the dataset root.
    """
    class_names = {"names": [encode_text(name).decode() for name in names]}
    return {
        "classes.txt": "".join(" ".join(name.splitlines()) + "\n" for name in names),
        # Quoted, so that no YAML version reads a name such as "no" or "1e3" as another type.
        "data.yaml": "train: train.txt\nval: val.txt\n"
        + yaml.safe_dump(class_names, default_style='"', allow_unicode=True),
        **{
            f"{split}.txt": "".join(f"./{path}\n" for path in sorted(paths))
            for split, paths in split_dataset(has_objects).items()
        },
    }
