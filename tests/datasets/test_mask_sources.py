import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from wsod_fss.datasets import CocoMasks, Fss1000Masks, PascalMasks
from wsod_fss.errors import InputError


@pytest.fixture
def voc_root(synthetic_root, tmp_path):
    return shutil.copytree(synthetic_root, tmp_path / "devkit") / "VOC2012"


def test_pascal_folds_hold_out_five_classes_each(build_episodes, voc_root, save_image):
    labels = np.resize(np.arange(1, 21, dtype=np.uint8), (96, 128))
    for name in ("train_0000", "train_0001", "val_0000", "val_0001"):
        save_image(voc_root / f"SegmentationClass/{name}.png", labels)
    source = {"type": "PascalMasks", "data_root": voc_root.parent}
    for fold in range(4):
        train = build_episodes(source | {"split": "train"}, fold=fold)
        test = build_episodes(source | {"split": "val"}, fold=fold, test_mode=True)
        held_out = set(range(5 * fold + 1, 5 * fold + 6))
        assert set(test.ids_by_label) == held_out
        assert set(train.ids_by_label) == set(range(1, 21)) - held_out
    assert "without SBD" in train.description


@pytest.mark.parametrize("suffix", ["png", "mat"])
def test_sbd_masks_are_used_without_the_val_images(suffix, build_episodes, voc_root, save_image):
    (directory := voc_root / "SegmentationClassAug").mkdir()
    shutil.copy(voc_root / "JPEGImages/val_0000.jpg", voc_root / "JPEGImages/extra.jpg")
    labels = 4 * np.tri(96, 128, dtype=np.uint8)
    for name in ("extra", "val_0000", "train_0000"):
        if suffix == "mat":
            savemat(directory / f"{name}.mat", {"GTcls": {"Segmentation": labels}})
        else:
            save_image(directory / f"{name}.png", labels)
    dataset = build_episodes(voc_root.parent)
    assert "extra" in dataset.ids_by_label[4] and "val_0000" not in dataset.img_ids
    assert np.array_equal(dataset.source.load_mask("extra", 4), labels == 4)
    # VOC's own mask takes precedence over a .mat file, but not over a converted one.
    assert np.array_equal(dataset.source.load_mask("train_0000", 4), labels == 4) == (
        suffix == "png"
    )
    assert "SBD masks" in dataset.description


def test_ignored_pixels_are_kept_and_a_resized_mask_is_named(build_episodes, voc_root, save_image):
    labels = np.resize(np.uint8([0, 3, 7, 255]), (48, 64))
    save_image(voc_root / "SegmentationClass/train_0000.png", labels)
    mask = PascalMasks(voc_root.parent, "train").load_mask("train_0000", 7)
    assert mask[0, :4].tolist() == [0, 0, 1, 255]
    dataset = build_episodes(voc_root.parent)
    index = [episode.query for episode in dataset.queries].index("train_0000")
    with pytest.raises(InputError, match=r"train_0000.jpg is \(96, 128\).*mask is \(48, 64\)"):
        dataset[index]


def test_coco_folds_take_every_fourth_class_and_ignore_crowds(coco_root):
    source = CocoMasks(coco_root, "train")
    assert [source.classes[k - 1] for k in source.get_held_out_labels(1)] == ["class2", "class6"]
    expected = np.zeros((24, 32), np.uint8)
    expected[:8, :8], expected[16:, :8] = 1, 255
    assert np.array_equal(source.load_mask("00", 2), expected)
    assert source.compute_areas({2})["00", 2] == 64
    assert not source.load_mask("00", 6).any()


def test_fss1000_masks_are_binarized_at_the_images_size(build_episodes, tmp_path, save_image):
    for name in ("apple/1", "apple/2", "pear/1"):
        save_image(tmp_path / f"{name}.jpg")
        mask = Image.new("RGBA", (64, 36) if name == "apple/2" else (32, 24), (3, 2, 0, 255))
        mask.paste((254, 250, 0, 255), (0, 0, mask.width // 2, mask.height))
        mask.save(tmp_path / f"{name}.png")
    (tmp_path / "test.txt").write_text("apple\n")
    options = {"data_root": tmp_path, "split": "test", "class_lists": tmp_path}
    dataset = build_episodes({"type": "Fss1000Masks", **options}, test_mode=True)
    masks = [dataset[index]["data_samples"].gt_sem_seg.data[0] for index in range(len(dataset))]
    assert np.array_equal(masks, np.broadcast_to(np.arange(32) < 16, (2, 24, 32)))
    with pytest.raises(InputError, match="Leave out --fold"):
        build_episodes({"type": "Fss1000Masks", **options}, fold=0)
    (tmp_path / "test.txt").write_text("plum\n")
    with pytest.raises(InputError, match='names "plum"'):
        Fss1000Masks(**options)


def test_combined_sources_take_absent_queries_from_the_classs_own(
    build_episodes, voc_root, coco_root, tmp_path
):
    shutil.copytree(coco_root, tmp_path / "coco")
    sources = [
        {"type": "SyntheticMasks", "subdirectory": "devkit", "split": "train"},
        {"type": "CocoMasks", "subdirectory": "coco", "split": "train"},
    ]
    source = {"type": "CombinedMasks", "data_root": tmp_path, "sources": sources}
    dataset = build_episodes(source, absent_share=1.0, min_area=100)
    assert dataset.metainfo["classes"][12:14] == ("class1", "class2")
    episodes = list(map(dataset.sample_episode, range(40)))
    assert {(item.query[0], item.label > 12) for item in episodes} == {("0", False), ("1", True)}
    sample = dataset[next(index for index, item in enumerate(episodes) if item.label > 12)]
    assert sample["inputs"]["support_masks"].sum() == pytest.approx(320 * 32 / 24, rel=0.1)
    assert sample["data_samples"].is_class_absent
    assert not sample["data_samples"].gt_sem_seg.data.any()
