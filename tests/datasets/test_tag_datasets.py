import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from wsod_fss.annotations.voc import read_objects
from wsod_fss.datasets import CocoTags, ResumableSampler
from wsod_fss.datasets.tag_datasets import SyntheticTagDataset, hide_tags, mark_weak_negatives
from wsod_fss.errors import InputError
from wsod_fss.registry import DATASETS
from wsod_fss.structures import WEAK_NEGATIVE

PIPELINE = [
    {"type": "LoadImageFromFile"},
    {"type": "ResizeToMultiple", "size": 64, "keep_ratio": True},
    {"type": "PackTagInputs"},
]
OPTIONS = {"split": "train", "year": 2012, "pipeline": PIPELINE}


def list_ids(dataset):
    return [dataset[index]["data_samples"].img_id[-1] for index in range(len(dataset))]


def test_training_reads_tags_but_no_boxes_or_masks(synthetic_root, tmp_path):
    root = shutil.copytree(synthetic_root, tmp_path / "devkit") / "VOC2012"
    labels = np.unique(Image.open(root / "SegmentationClass/train_0000.png"))[1:] - 1
    (root / "SegmentationClass/train_0000.png").write_text("corrupt")
    xml = root / "Annotations/train_0000.xml"
    xml.write_text(re.sub(r">\d+<", ">corrupt<", xml.read_text()))
    dataset = SyntheticTagDataset(data_root=root.parent, limit=1, **OPTIONS)
    sample = dataset[0]["data_samples"]
    assert sample.gt_tags.nonzero()[:, 0].tolist() == labels.tolist()
    assert sample.keys() == ["gt_tags"]
    assert not {"instances", "seg_map_path"} & set(dataset.get_data_info(0))
    with pytest.raises(InputError, match="malformed shape"):
        SyntheticTagDataset(data_root=root.parent, test_mode=True, **OPTIONS)


def test_test_samples_have_ground_truth_in_original_pixels(synthetic_root):
    packed = SyntheticTagDataset(data_root=synthetic_root, test_mode=True, **OPTIONS)[0]
    sample, root = packed["data_samples"], synthetic_root / "VOC2012"
    assert (packed["inputs"].shape, sample.scale_factor) == ((3, 48, 64), (0.5, 0.5))
    boxes = read_objects(root / "Annotations/train_0000.xml").boxes
    assert np.array_equal(sample.gt_instances.bboxes, boxes)
    mask = np.array(Image.open(root / "SegmentationClass/train_0000.png"))
    assert np.array_equal(sample.gt_label_map, mask)


def test_a_test_split_without_annotations_has_unknown_tags(tmp_path, save_image):
    save_image(tmp_path / "VOC2012/JPEGImages/a.jpg")
    (tmp_path / "VOC2012/ImageSets/Main").mkdir(parents=True)
    (tmp_path / "VOC2012/ImageSets/Main/test.txt").write_text("a")
    dataset = SyntheticTagDataset(data_root=tmp_path, test_mode=True, **OPTIONS | {"split": "test"})
    sample = dataset[0]["data_samples"]
    assert (sample.gt_tags.tolist(), len(sample.gt_instances)) == ([-1] * 12, 0)


def test_an_unknown_class_name_is_refused(synthetic_root):
    with pytest.raises(InputError, match=r"train_0000.xml: .* is not among"):
        SyntheticTagDataset(data_root=synthetic_root, classes=["cat"], **OPTIONS)


def test_coco_tags_match_its_boxes(coco_root):
    train, test = (
        CocoTags("train", data_root=coco_root, limit=5, pipeline=PIPELINE, test_mode=mode)
        for mode in (False, True)
    )
    for index in range(5):
        sample, instances = train[index]["data_samples"], test[index]["data_samples"].gt_instances
        assert sample.keys() == ["gt_tags"]
        assert torch.equal(sample.gt_tags.nonzero()[:, 0], instances.labels.unique())
    first = test[0]["data_samples"]
    assert first.gt_instances.bboxes.tolist() == [[0, 0, 8, 8], [10, 4, 30, 20]]
    assert first.ignored_instances.bboxes.tolist() == [[0, 16, 8, 24]]


def test_hidden_tags_and_positives_only():
    tags = np.random.default_rng(0).integers(0, 2, (400, 5))
    half = hide_tags(tags, 0.5, False, seed=1)
    assert 0.45 < (half == -1).mean() < 0.55 and (half == tags)[half >= 0].all()
    assert np.array_equal(mark_weak_negatives(half), half)
    positives = hide_tags(tags, 0.5, True, seed=1)
    assert set(np.unique(mark_weak_negatives(positives))) == {1, WEAK_NEGATIVE}


def test_indices_and_lazy_init(synthetic_root, tmp_path):
    dataset = SyntheticTagDataset(data_root=synthetic_root, indices=2, **OPTIONS)
    assert list_ids(dataset) == ["0", "1"]
    lazy = SyntheticTagDataset(
        data_root=tmp_path / "link", indices=[5, 2], lazy_init=True, **OPTIONS
    )
    (tmp_path / "link").symlink_to(synthetic_root)
    assert list_ids(lazy) == ["5", "2"]


def test_concat_and_repeat_wrappers(synthetic_root):
    config = {"type": "SyntheticTagDataset", "data_root": synthetic_root, **OPTIONS}
    parts = [config | {"limit": 2}, config | {"split": "val", "indices": [7]}]
    joined = {"type": "ConcatDataset", "datasets": parts}
    dataset = DATASETS.build({"type": "RepeatDataset", "times": 2, "dataset": joined})
    assert list_ids(dataset) == list("017017")
    assert len(dataset.metainfo["classes"]) == 12
    assert sorted(ResumableSampler(dataset, group_size=2)) == list(range(6))


def test_a_datasets_proposals_are_in_input_pixels(synthetic_root):
    generator = {"type": "SelectiveSearch", "size": 64}
    options = {"data_root": synthetic_root, "limit": 1} | OPTIONS
    dataset = SyntheticTagDataset(proposals=generator, **options)
    expected = dataset.proposals(synthetic_root / "VOC2012/JPEGImages/train_0000.jpg")
    boxes = dataset[0]["data_samples"].proposals.bboxes.numpy()
    assert boxes == pytest.approx(expected * [64, 48, 64, 48], abs=1e-4)

    step = {"type": "GenerateProposals", "generator": generator}
    options["pipeline"] = [PIPELINE[0], step, *PIPELINE[1:]]
    assert np.array_equal(SyntheticTagDataset(**options)[0]["data_samples"].proposals.bboxes, boxes)
    assert "proposals" not in SyntheticTagDataset(proposals=None, **options)[0]["data_samples"]
