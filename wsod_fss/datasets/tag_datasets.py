"""Images with tags. Ground-truth boxes and masks are read in `test_mode` only, except by `fit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from wsod_fss.annotations import coco, voc
from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.datasets.pipelines import build_pipeline, check_proposals_follow, find_proposal_config
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES
from wsod_fss.errors import InputError
from wsod_fss.fileio.hashing import hash_file_cached, hash_json
from wsod_fss.images.decoding import read_image_size
from wsod_fss.registry import DATASETS, TASK_UTILS
from wsod_fss.structures import WEAK_NEGATIVE


def hide_tags(tags: np.ndarray, known_ratio: float, positives_only: bool, seed: int) -> np.ndarray:
    """Make some of the (images, C) tags unknown, to study partial labels."""
    is_known = np.random.default_rng(seed).random(tags.shape) < known_ratio
    return np.where(is_known & ((tags == PRESENT) | (not positives_only)), tags, UNKNOWN)


def mark_weak_negatives(tags: np.ndarray, min_negatives: int = 10) -> np.ndarray:
    """Turn unknown tags into `WEAK_NEGATIVE` in the classes that have too few known negatives."""
    required = np.minimum(min_negatives, (tags == PRESENT).sum(axis=0))
    lacks_negatives = (tags == ABSENT).sum(axis=0) < required
    return np.where((tags == UNKNOWN) & lacks_negatives, WEAK_NEGATIVE, tags)


def encode_tags(labels: Sequence[int], num_classes: int) -> np.ndarray:
    """(C,): `PRESENT` at `labels`, and `ABSENT` elsewhere."""
    return np.where(np.isin(np.arange(num_classes), labels), PRESENT, ABSENT)


def create_instance(box: Sequence[float], label: int, is_ignored: bool) -> dict:
    """One entry of `instances`, in mmdet's format; `box` is continuous xyxy."""
    return {"bbox": list(map(float, box)), "bbox_label": label, "ignore_flag": int(is_ignored)}


class BaseTagDataset(BaseDataset):
    """Subclasses define `load_samples`. Further arguments are those of MMEngine's `BaseDataset`.

    Args:
        proposals: the config of a `ProposalSource`, or None; by default that of the pipeline's
            `GenerateProposals`.
        limit: keep only the first images.
        known_share: keep this fraction of the tags, drawn with `seed`; the rest become unknown.
        positives_only: make every absent tag unknown.
        unknown_as_absent: treat unknown tags as absent, as a baseline.
    """

    description = ""

    def __init__(
        self,
        pipeline: Sequence[dict] = (),
        proposals: dict | str | None = "pipeline",
        limit: int | None = None,
        known_share: float = 1.0,
        positives_only: bool = False,
        unknown_as_absent: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if proposals == "pipeline":
            proposals = find_proposal_config(pipeline)
        self.proposals: Any = proposals and TASK_UTILS.build(proposals)
        self.limit, self.unknown_as_absent = limit, unknown_as_absent
        self.partial_labels = known_share, positives_only, seed
        built = build_pipeline(pipeline)
        if self.proposals:
            check_proposals_follow(built.transforms)
        super().__init__(pipeline=built.transforms, **kwargs)

    def load_samples(self) -> list[dict]:
        """Set `_metainfo["classes"]`, and return one dict for each of the first `limit` images.

        It has `img_id`, `img_path` and `gt_tags` (C,). In test mode it may also have mmdet's
        `instances`, and a `seg_map_path`.
        """
        raise NotImplementedError

    def load_data_list(self) -> list[dict]:
        """Add image sizes to `load_samples`, and apply the partial-label options."""
        samples = self.load_samples()
        tags = hide_tags(np.array([sample["gt_tags"] for sample in samples]), *self.partial_labels)
        if self.unknown_as_absent:
            tags = np.where(tags == UNKNOWN, ABSENT, tags)
        for sample, row in zip(samples, mark_weak_negatives(tags).tolist(), strict=True):
            height, width = read_image_size(sample["img_path"])
            sample.update(img_path=str(sample["img_path"]), gt_tags=row, ori_shape=(height, width))
            sample.update(height=height, width=width)
        return samples

    def list_data_infos(self) -> list[dict]:
        """Return every sample's `get_data_info`."""
        return list(map(self.get_data_info, range(len(self))))

    def full_init(self) -> None:
        """Load the annotations, and compute or read the proposals."""
        if not self._fully_initialized:
            super().full_init()
            if self.proposals:
                self.proposals.prepare([Path(info["img_path"]) for info in self.list_data_infos()])

    def compute_content_hash(self) -> str:
        """Hash the images and the tags, which a resumed run must share with its checkpoint."""
        infos = self.list_data_infos()
        images = [hash_file_cached(Path(info["img_path"])) for info in infos]
        return hash_json([images, [info["gt_tags"] for info in infos]])

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline on one sample, with its proposals and its ground-truth mask."""
        results = self.get_data_info(idx)
        if self.proposals:
            scale = np.array(results["ori_shape"][::-1] * 2)
            results["ori_proposals"] = self.proposals(Path(results["img_path"])) * scale
        if "seg_map_path" in results:
            results["ori_gt_seg_map"] = voc.read_label_map(results["seg_map_path"])
        return self.pipeline(results)


@DATASETS.register_module()
class VocTags(BaseTagDataset):
    """PASCAL VOC. A class with only difficult objects counts as present."""

    METAINFO: dict = {"classes": voc.VOC_CLASSES}

    def __init__(
        self, split: str, year: int = 2007, classes: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        self.split, self.year = split, year
        if classes:
            kwargs["metainfo"] = {**kwargs.get("metainfo", {}), "classes": tuple(classes)}
        super().__init__(**kwargs)

    def load_samples(self) -> list[dict]:
        """Read `ImageSets/Main/<split>.txt` and the XML annotations."""
        root = Path(self.data_root) / f"VOC{self.year}"
        ids = voc.read_split(root, "Main", self.split)[: self.limit]
        self.description = f"VOC{self.year} {self.split}, {len(ids)} images"
        if self.test_mode:
            self._metainfo.update(year=self.year, split=self.split)
        return [self._load_sample(root, img_id) for img_id in ids]

    def _load_sample(self, root: Path, img_id: str) -> dict:
        xml, classes = root / "Annotations" / f"{img_id}.xml", self._metainfo["classes"]
        sample: dict = {"img_id": img_id, "img_path": root / "JPEGImages" / f"{img_id}.jpg"}
        # From 2008 on, only the evaluation server has the test split's annotations.
        if self.test_mode and self.split == "test" and self.year > 2007 and not xml.exists():
            return sample | {"gt_tags": [UNKNOWN] * len(classes), "instances": []}
        objects = voc.read_objects(xml) if self.test_mode else None
        names = objects.names if objects else [name for name, _ in voc.read_object_names(xml)]
        if unknown := [name for name in names if name not in classes]:
            raise InputError(
                f'{xml}: "{unknown[0]}" is not among the dataset\'s `classes`. '
                "Correct the name, or add it there."
            )
        labels = list(map(classes.index, names))
        if objects:
            sample["instances"] = list(
                map(create_instance, objects.boxes, labels, objects.difficult)
            )
            if (mask_path := root / "SegmentationClass" / f"{img_id}.png").exists():
                sample["seg_map_path"] = mask_path
        return sample | {"gt_tags": encode_tags(labels, len(classes))}


@DATASETS.register_module()
class SyntheticTagDataset(VocTags):
    """The demo's generated images."""

    METAINFO = {"classes": SYNTHETIC_CLASSES}


@DATASETS.register_module()
class CocoTags(BaseTagDataset):
    """COCO, in the 2014 or the 2017 layout. Crowds are ignored in evaluation."""

    def __init__(self, split: str, **kwargs: Any) -> None:
        self.split = split
        super().__init__(**kwargs)

    def load_samples(self) -> list[dict]:
        """Read `annotations/instances_<split><year>.json`."""
        ann_file, image_directory = coco.locate_split(Path(self.data_root), self.split)
        index = coco.open_coco(ann_file)
        label_of = {category: label for label, category in enumerate(sorted(index.cats))}
        self._metainfo["classes"] = tuple(index.cats[category]["name"] for category in label_of)
        samples = []
        for img_id in sorted(index.imgs)[: self.limit]:
            annotations = index.imgToAnns[img_id]
            labels = [label_of[item["category_id"]] for item in annotations]
            sample = {
                "img_id": img_id,
                "img_path": image_directory / index.imgs[img_id]["file_name"],
            }
            if self.test_mode:
                boxes = [(x, y, x + w, y + h) for x, y, w, h in (a["bbox"] for a in annotations)]
                crowds = [bool(item.get("iscrowd")) for item in annotations]
                sample["instances"] = list(map(create_instance, boxes, labels, crowds))
            samples.append(sample | {"gt_tags": encode_tags(labels, len(label_of))})
        if self.test_mode:
            self._metainfo["ann_file"] = str(ann_file)
        self.description = f"COCO {image_directory.name}, {len(samples)} images"
        return samples


@DATASETS.register_module()
class TagArrayDataset(BaseTagDataset):
    """`ann_file` is an .npz file, as `fit` writes it.

    It has `paths`, `classes`, `tags`, and `is_annotated` for each image. A row of `boxes` is an
    image index, xyxy, a label and an ignore flag; an annotated image has `instances` in any mode.
    """

    def load_samples(self) -> list[dict]:
        """Read the arrays."""
        with np.load(self.ann_file) as content:
            arrays = {key: content[key].tolist() for key in content}
        self._metainfo["classes"] = tuple(arrays["classes"])
        self.description = f"{len(set(arrays['paths']))} tagged images"
        rows = enumerate(zip(arrays["paths"], arrays["tags"], arrays["is_annotated"], strict=True))
        samples: list[dict] = [
            {"img_id": index, "img_path": path, "gt_tags": tags}
            | ({"instances": []} if flag else {})
            for index, (path, tags, flag) in rows
        ]
        for index, *box, label, is_ignored in arrays["boxes"]:
            samples[int(index)]["instances"].append(create_instance(box, int(label), is_ignored))
        return samples[: self.limit]
