"""Datasets of a user's own files, read as `fit --tags` and `segment --support` read them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, IGNORE_INDEX, MAX_CLASSES, UNKNOWN
from wsod_fss.annotations.readers import ImageAnnotation, is_annotation_path, read_annotations
from wsod_fss.annotations.readers.structures import BACKGROUND_LABELS, IGNORE_LABEL
from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.annotations.voc import read_label_map
from wsod_fss.datasets.mask_sources import MaskSource, count_labels, select_label
from wsod_fss.datasets.tag_datasets import BaseTagDataset, create_instance
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import get_name_key, read_lines
from wsod_fss.images.decoding import IMAGE_SUFFIXES, open_image, read_image_size
from wsod_fss.images.discovery import ImageFile, find_images
from wsod_fss.images.name_index import ImageNameIndex
from wsod_fss.registry import DATASETS


def _match_annotations(
    entries: Sequence[ImageAnnotation], images: Sequence[ImageFile], directory: Path
) -> tuple[dict[str, ImageAnnotation], list[ImageAnnotation]]:
    """Return the entries by their image's `name`, and the entries that match no image."""
    name_index = ImageNameIndex(images, directory, skip_missing=True)
    matched, unmatched = {}, []
    for entry in entries:
        if (index := name_index.resolve_entry(entry)) is None:
            unmatched.append(entry)
        else:
            matched[images[index].name] = entry
    return matched, unmatched


def _read_class_names(path: Path) -> list[str]:
    """Read one name per line. A first line that names the background is label 0, not a class."""
    names = [name for _, name in read_lines(path)] if path.is_file() else []
    if names and names[0].lower().strip("_") == "background":
        del names[0]
    if not names:
        raise InputError(f"{path}: no class names. Write one on each line, or set `classes`.")
    return names


def _read_single_class_mask(path: Path, max_label: int = 31) -> np.ndarray:
    """Read (H, W) uint8 labels from a label map, or from a binary mask in any image format.

    A file is a label map if its largest value, apart from 255, is from 1 to `max_label`.
    """
    with open_image(path) as image:
        is_single_band = len(image.getbands()) == 1
        levels = np.array(image if is_single_band else image.convert("RGBA"))
    if not is_single_band:
        alpha = levels[..., 3]
        levels = alpha if alpha.min() == 0 else levels[..., :3].max(axis=2)
    is_label_map = 1 <= levels[levels != IGNORE_INDEX].max(initial=0) <= max_label
    return (levels if is_label_map else levels > levels.max() / 2).astype(np.uint8)


@DATASETS.register_module()
class CustomTagDataset(BaseTagDataset):
    """The images under `data_root / data_prefix["img"]`, with the tags in `ann_file`.

    `ann_file` is any tag source of `fit --tags`; without it, each subdirectory is a class. In test
    mode, an annotation file's boxes are the ground truth. `metainfo=dict(classes=...)` fixes the
    classes and their order; by default they are sorted by name.

    Args:
        tag_options: the keywords of `fit` that control reading, such as `tag_column`.
    """

    def __init__(
        self, data_prefix: dict | None = None, tag_options: dict | None = None, **kwargs: Any
    ) -> None:
        if set(data_prefix or {}) - {"img"}:
            raise InputError('CustomTagDataset\'s data_prefix has only the key "img".')
        self.tag_options = dict(tag_options or {})
        super().__init__(data_prefix={"img": "", **(data_prefix or {})}, **kwargs)

    def load_samples(self) -> list[dict]:
        """Read the tags and, in test mode, the boxes."""
        directory = Path(self.data_prefix["img"])
        table = read_tags(directory, self.ann_file or None, **self.tag_options)
        classes = self._metainfo.setdefault("classes", tuple(table.classes))
        label_of = {get_name_key(name): label for label, name in enumerate(classes)}
        is_unknown = self.tag_options.get("unlisted") == "unknown"
        tags = np.full((len(table.images), len(classes)), UNKNOWN if is_unknown else ABSENT)
        for name, column in zip(table.classes, table.tags.T, strict=True):
            if get_name_key(name) not in label_of:
                raise InputError(
                    f'{self.ann_file or directory}: "{name}" is not among the classes '
                    f"{list(classes)}. Correct it, or add it to the training data."
                )
            tags[:, label_of[get_name_key(name)]] = column
        samples: list[dict] = [
            {"img_id": image.name, "img_path": image.path, "gt_tags": row}
            for image, row in zip(table.images[: self.limit], tags, strict=False)
        ]
        if self.test_mode and self.ann_file and is_annotation_path(Path(self.ann_file)):
            entries = read_annotations(Path(self.ann_file)).images
            matched, _ = _match_annotations(entries, table.images, directory)
            for sample in samples:
                shape = read_image_size(sample["img_path"])
                sample["instances"] = [
                    create_instance(
                        item.get_box(shape), label_of[key], item.is_difficult or item.is_crowd
                    )
                    for item in matched[sample["img_id"]].objects
                    if (key := get_name_key(item.name)) in label_of
                ]
        self.description = f"{directory.name}, {len(samples)} images"
        return samples


@DATASETS.register_module()
class CustomMasks(MaskSource):
    """The images in the directory `images`, with the masks in `masks`; both are under `data_root`.

    Args:
        masks: a directory of label maps named like the images (palette or 8-bit gray PNG; 0 is
            background, k is `classes[k - 1]`, 255 is ignored), or COCO, CVAT, LabelMe or YOLO
            annotations. With one class, binary masks in any image format work too.
        classes: for label maps, by default the lines of `data_root/classes.txt`; for annotations,
            their own classes.
    """

    def __init__(
        self,
        data_root: str,
        images: str = "images",
        masks: str = "masks",
        classes: Sequence[str] | None = None,
    ) -> None:
        directory, mask_path = Path(data_root) / images, Path(data_root) / masks
        if not mask_path.exists():
            raise InputError(f"{mask_path}: no such file or directory. Set the source's `masks`.")
        # Annotation files may lie beside or above the images; mask images may not.
        has_images = any(path.suffix.lower() in IMAGE_SUFFIXES for path in mask_path.rglob("*"))
        self.has_label_maps = has_images and not directory.is_relative_to(mask_path)
        files = find_images([directory], [mask_path] if self.has_label_maps else [])
        self.paths = {image.name: image.path for image in files}
        if self.has_label_maps:
            self.classes = tuple(classes or _read_class_names(Path(data_root) / "classes.txt"))
            if len(self.classes) > MAX_CLASSES:
                raise InputError(f"{mask_path}: a label map holds at most {MAX_CLASSES} classes.")
            entries = [ImageAnnotation(x.name, str(x.path)) for x in find_images([mask_path])]
        else:
            annotations = read_annotations(mask_path)
            self.classes, entries = tuple(classes or annotations.classes), annotations.images
        self.entries, unmatched = _match_annotations(entries, files, directory)
        if unmatched:
            raise InputError(
                f'{unmatched[0].location}: no image "{Path(unmatched[0].file_name).stem}" under '
                f"{directory}. Add the image, or give it and its mask the same name."
            )
        self.img_ids = sorted(self.entries)
        self.description = f"{images}, {len(self.img_ids)} images"

    def get_image_path(self, img_id: str) -> Path:
        return self.paths[img_id]

    def _load_label_map(self, img_id: str) -> np.ndarray:
        path = Path(self.entries[img_id].location)
        label_map = (_read_single_class_mask if len(self.classes) == 1 else read_label_map)(path)
        if (largest := label_map[label_map != IGNORE_INDEX].max(initial=0)) > len(self.classes):
            raise InputError(
                f"{path} has the label {largest}, but there are {len(self.classes)} classes. "
                "Add its name to classes.txt."
            )
        return label_map

    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        areas: dict[tuple[str, int], float] = {}
        for img_id in self.img_ids:
            if self.has_label_maps:
                areas |= count_labels(img_id, self._load_label_map(img_id), labels)
                continue
            names = {get_name_key(item.name) for item in self.entries[img_id].objects}
            for label in (k for k in labels if get_name_key(self.classes[k - 1]) in names):
                areas[img_id, label] = int((self.load_mask(img_id, label) == 1).sum())
        return areas

    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        if self.has_label_maps:
            return select_label(self._load_label_map(img_id), label)
        mask = np.zeros(shape := read_image_size(self.paths[img_id]), np.uint8)
        values = {get_name_key(self.classes[label - 1]): 1, IGNORE_LABEL: IGNORE_INDEX}
        values |= dict.fromkeys(BACKGROUND_LABELS, 0)
        for item in sorted(self.entries[img_id].shapes, key=lambda x: (x.z_order, not x.is_crowd)):
            if (value := values.get(get_name_key(item.name))) is not None:
                mask[item.rasterize_mask(shape)] = IGNORE_INDEX if item.is_crowd else value
        return mask
