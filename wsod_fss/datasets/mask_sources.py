"""The sources of episodes: which images contain which class, and their masks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

from wsod_fss.annotations import coco, voc
from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES
from wsod_fss.errors import InputError
from wsod_fss.fileio.text import read_lines
from wsod_fss.images.decoding import open_image, read_image_size
from wsod_fss.registry import DATASETS

NUM_FOLDS = 4


class MaskSource(ABC):
    """Labels count from 1: label k is `classes[k - 1]`.

    Attributes:
        is_sampled_by_class: test episodes cycle through the classes instead of the images.
    """

    classes: tuple[str, ...]
    description: str
    img_ids: Collection[str]
    is_sampled_by_class = False

    def get_held_out_labels(self, fold: int) -> Collection[int]:
        """Return the labels that a fold tests on: by default every fourth."""
        return range(fold + 1, len(self.classes) + 1, NUM_FOLDS)

    @abstractmethod
    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        """Return the pixel count of each (image id, label) that occurs, for `labels` only."""

    @abstractmethod
    def get_image_path(self, img_id: str) -> Path:
        """Return an image's file."""

    @abstractmethod
    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        """(H, W) uint8: 1 on the class, 255 on ignored pixels, 0 elsewhere."""

    def is_annotated(self, img_id: str, label: int) -> bool:
        """Whether the class would have been annotated, had it been in the image."""
        return True


def count_labels(
    img_id: str, label_map: np.ndarray, labels: Collection[int]
) -> dict[tuple[str, int], float]:
    """Return one image's entries of `MaskSource.compute_areas`."""
    counts = np.bincount(label_map.ravel(), minlength=IGNORE_INDEX)
    return {(img_id, label): counts[label] for label in labels if counts[label]}


def select_label(label_map: np.ndarray, label: int) -> np.ndarray:
    """Convert an (H, W) uint8 label map to one class's mask of 0, 1 and 255."""
    return np.where(label_map == IGNORE_INDEX, label_map, label_map == label)


@DATASETS.register_module()
class PascalMasks(MaskSource):
    """PASCAL-5i. With SBD's masks, "train" is every annotated image outside the val list.

    SBD's masks are `SegmentationClassAug/*.png`, or the original `*.mat` files in that directory.
    """

    classes = voc.VOC_CLASSES

    def __init__(self, data_root: str, split: str, year: int = 2012) -> None:
        self.root = Path(data_root) / f"VOC{year}"
        self.img_ids = voc.read_split(self.root, "Segmentation", split)
        directory = self.root / "SegmentationClassAug"
        self.sbd_paths = {
            p.stem: p for suffix in ("mat", "png") for p in directory.glob(f"*.{suffix}")
        }
        if self.sbd_paths and split == "train":
            validation = voc.read_split(self.root, "Segmentation", "val")
            self.img_ids = sorted({*self.sbd_paths, *self.img_ids}.difference(validation))
        # The .mat files have no ignored boundary, so VOC's own masks take precedence over them.
        for path in (self.root / "SegmentationClass").glob("*.png"):
            if self.sbd_paths.get(path.stem, path).suffix == ".mat":
                self.sbd_paths[path.stem] = path
        masks = (
            "SBD masks (SegmentationClassAug)"
            if self.sbd_paths
            else "SegmentationClass, without SBD"
        )
        self.description = f"VOC{year} {split}, {len(self.img_ids)} images, {masks}"

    def get_held_out_labels(self, fold: int) -> Collection[int]:
        count = len(self.classes) // NUM_FOLDS
        return range(count * fold + 1, count * (fold + 1) + 1)

    def get_image_path(self, img_id: str) -> Path:
        return self.root / "JPEGImages" / f"{img_id}.jpg"

    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        areas = (count_labels(x, self._load_label_map(x), labels) for x in self.img_ids)
        return {key: area for counts in areas for key, area in counts.items()}

    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        return select_label(self._load_label_map(img_id), label)

    def _load_label_map(self, img_id: str) -> np.ndarray:
        default = self.root / "SegmentationClass" / f"{img_id}.png"
        return voc.read_label_map(self.sbd_paths.get(img_id, default))


@DATASETS.register_module()
class SyntheticMasks(PascalMasks):
    """The demo's generated images."""

    classes = SYNTHETIC_CLASSES


@DATASETS.register_module()
class CocoMasks(MaskSource):
    """COCO-20i, in the 2014 or the 2017 layout. Crowds are ignored."""

    is_sampled_by_class = True

    def __init__(self, data_root: str, split: str) -> None:
        ann_file, self.image_directory = coco.locate_split(Path(data_root), split)
        index = coco.open_coco(ann_file)
        categories = sorted(index.cats)
        self.classes = tuple(index.cats[category]["name"] for category in categories)
        self.images = {Path(image["file_name"]).stem: image for image in index.imgs.values()}
        self.img_ids = list(self.images)
        self.annotations = defaultdict(list)
        for annotation in index.anns.values():
            img_id = Path(index.imgs[annotation["image_id"]]["file_name"]).stem
            label = categories.index(annotation["category_id"]) + 1
            self.annotations[img_id, label].append(annotation)
        self.description = f"COCO {self.image_directory.name}, {len(self.img_ids)} images"

    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        return {
            key: sum(item["area"] for item in annotations if not item.get("iscrowd"))
            for key, annotations in self.annotations.items()
            if key[1] in labels
        }

    def get_image_path(self, img_id: str) -> Path:
        return self.image_directory / self.images[img_id]["file_name"]

    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        shape = self.images[img_id]["height"], self.images[img_id]["width"]
        return coco.rasterize_class_mask(self.annotations.get((img_id, label), []), shape)


@DATASETS.register_module()
class Fss1000Masks(MaskSource):
    """FSS-1000: one directory per class. `<class_lists>/<split>.txt` names the split's classes."""

    def __init__(self, data_root: str, split: str, class_lists: str | None = None) -> None:
        self.root = Path(data_root)
        list_path = Path(class_lists or self.root / "splits") / f"{split}.txt"
        self.classes = tuple(name for _, name in read_lines(list_path))
        for name in self.classes:
            if not (self.root / name).is_dir():
                raise InputError(
                    f'{list_path} names "{name}", but {self.root / name} is missing. '
                    "Point --data-root at FSS-1000's directory of classes."
                )
        paths = (path for name in self.classes for path in (self.root / name).glob("*.jpg"))
        self.img_ids = sorted(f"{path.parent.name}/{path.stem}" for path in paths)
        self.description = f"FSS-1000 {split}, {len(self.classes)} classes"

    def get_held_out_labels(self, fold: int) -> Collection[int]:
        raise InputError("FSS-1000 is split by class lists, not by folds. Leave out --fold.")

    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        label_of = {name: label for label, name in enumerate(self.classes, 1)}
        pairs = ((img_id, label_of[img_id.partition("/")[0]]) for img_id in self.img_ids)
        return {pair: self.load_mask(*pair).sum() for pair in pairs if pair[1] in labels}

    def get_image_path(self, img_id: str) -> Path:
        return self.root / f"{img_id}.jpg"

    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        # The masks are RGBA and not strictly binary, and some differ in size from their image.
        size = read_image_size(self.get_image_path(img_id))[::-1]
        with open_image(self.root / f"{img_id}.png") as image:
            gray = np.asarray(image.convert("L").resize(size, Image.Resampling.NEAREST))
        has_class = img_id.startswith(f"{self.classes[label - 1]}/")
        return ((gray > gray.max() / 2) & has_class).astype(np.uint8)


@DATASETS.register_module()
class CombinedMasks(MaskSource):
    """Several sources as one, each in its `subdirectory` of `data_root`. Classes stay distinct."""

    def __init__(self, data_root: str, sources: Sequence[dict]) -> None:
        self.sources: list[MaskSource] = []
        for config in map(dict, sources):
            root = Path(data_root) / config.pop("subdirectory")
            self.sources.append(DATASETS.build(config | {"data_root": root}))
        self.classes = tuple(name for source in self.sources for name in source.classes)
        self.offsets = list(accumulate((len(item.classes) for item in self.sources), initial=0))
        self.img_ids = [f"{i}:{x}" for i, source in enumerate(self.sources) for x in source.img_ids]
        self.description = "; ".join(source.description for source in self.sources)

    def _resolve(self, img_id: str, label: int = 0) -> tuple[MaskSource, str, int]:
        index, _, source_id = img_id.partition(":")
        return self.sources[int(index)], source_id, label - self.offsets[int(index)]

    def get_held_out_labels(self, fold: int) -> Collection[int]:
        raise InputError("Combined datasets have no folds. Leave out --fold.")

    def compute_areas(self, labels: Collection[int]) -> dict[tuple[str, int], float]:
        areas = {}
        for index, (source, offset) in enumerate(zip(self.sources, self.offsets, strict=False)):
            source_labels = {k for k in range(1, len(source.classes) + 1) if k + offset in labels}
            for (img_id, label), area in source.compute_areas(source_labels).items():
                areas[f"{index}:{img_id}", label + offset] = area
        return areas

    def get_image_path(self, img_id: str) -> Path:
        source, source_id, _ = self._resolve(img_id)
        return source.get_image_path(source_id)

    def load_mask(self, img_id: str, label: int) -> np.ndarray:
        source, source_id, source_label = self._resolve(img_id, label)
        return source.load_mask(source_id, source_label)

    def is_annotated(self, img_id: str, label: int) -> bool:
        source, _, source_label = self._resolve(img_id, label)
        return 1 <= source_label <= len(source.classes)
