import shutil
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
import torch
from mmengine.dataset import ConcatDataset, RepeatDataset
from PIL import Image
from torch.testing import assert_close

from wsod_fss.annotations.episode_lists import write_episode_list
from wsod_fss.datasets.samplers import SeededDataset, SeededIndex
from wsod_fss.errors import InputError


def list_episodes(dataset):
    return list(map(dataset.sample_episode, range(len(dataset))))


def get_tensors(sample):
    return sample["inputs"] | {"gt": sample["data_samples"].gt_sem_seg.data}


def load_seeded(dataset, index, seed=0):
    return get_tensors(SeededDataset(dataset)[SeededIndex(index, seed)])


def test_test_episodes_are_those_of_version_0_2(build_episodes, synthetic_root):
    options = {"fold": 1, "shots": 2, "episodes": 3, "absent_share": 0.4, "test_mode": True}
    dataset = build_episodes(synthetic_root, "val", **options)
    assert list(map(astuple, list_episodes(dataset))) == [
        ("val_0020", ("val_0002", "val_0032"), 4),
        ("val_0009", ("val_0019", "val_0020"), 6),
        ("val_0032", ("val_0002", "val_0008"), 4),
        ("val_0026", ("val_0019", "val_0009"), 6),
    ]
    sample = dataset[0]["data_samples"]
    assert (sample.class_index, sample.gt_sem_seg.data.shape) == (3, (1, 96, 128))
    assert sample.img_path.endswith("val_0020.jpg") and sample.gt_sem_seg.data.sum() == 993


@pytest.mark.parametrize("test_mode", [False, True])
def test_an_episode_depends_only_on_its_index_and_seed(test_mode, build_episodes, synthetic_root):
    short, long = (
        build_episodes(synthetic_root, shots=2, episodes=count, test_mode=test_mode)
        for count in (10, 50)
    )
    for index in (7, 3):
        episode, expected = short.sample_episode(index), load_seeded(short, index)
        np.random.rand()
        assert episode == long.sample_episode(index)
        assert len({episode.query, *episode.supports}) == 3
        assert_close(load_seeded(long, index), expected)
        other_support = load_seeded(long, index, seed=1)["support"]
        assert torch.equal(other_support, expected["support"]) == test_mode


def test_held_out_masks_do_not_affect_training(build_episodes, synthetic_root, tmp_path):
    erased_root = shutil.copytree(synthetic_root, tmp_path / "devkit")
    erased_count = 0
    for path in (erased_root / "VOC2012/SegmentationClass").glob("*.png"):
        labels = np.array(Image.open(path))
        erased_count += np.isin(labels, (4, 5, 6)).any()
        Image.fromarray(labels * ~np.isin(labels, (4, 5, 6))).save(path)
    options = {"fold": 1, "absent_share": 0.3, "balance": 0.5, "min_area": 400}
    original, erased = (build_episodes(root, **options) for root in (synthetic_root, erased_root))
    assert erased_count == 20 and len(original) == len(erased)
    for index in range(len(original)):
        assert_close(load_seeded(original, index, index), load_seeded(erased, index, index))


def test_absent_episodes_are_appended_and_lack_the_class(build_episodes, synthetic_root):
    plain = build_episodes(synthetic_root, test_mode=True, episodes=20)
    mixed = build_episodes(synthetic_root, test_mode=True, episodes=20, absent_share=0.5)
    assert list_episodes(mixed)[:20] == list_episodes(plain)
    samples = [mixed[index]["data_samples"] for index in range(len(mixed))]
    assert [bool(sample.gt_sem_seg.data.any()) for sample in samples] == [True] * 20 + [False] * 10
    assert [sample.is_class_absent for sample in samples] == [False] * 20 + [True] * 10


def test_saved_episodes_load_again(build_episodes, synthetic_root, tmp_path):
    first = build_episodes(synthetic_root, fold=1, shots=2, test_mode=True, episodes=9, seed=5)
    write_episode_list(tmp_path / "fold1.txt", list_episodes(first))
    options = {"test_mode": True, "episode_list": str(tmp_path / "fold{fold}.txt"), "fold": 1}
    loaded = build_episodes(synthetic_root, shots=2, episodes=1000, **options)
    assert list_episodes(loaded) == list_episodes(first)
    with pytest.raises(InputError, match="use --shots 2"):
        build_episodes(synthetic_root, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2008_000001 val_0020 4", "needs the full dataset"),
        ("2008_000001__04", "needs the full dataset"),
        ("val_0020__01", "class 1 is not in this fold"),
    ],
)
def test_a_list_of_other_data_is_refused(line, message, build_episodes, synthetic_root, tmp_path):
    (path := tmp_path / "list.txt").write_text(line)
    with pytest.raises(InputError, match=message):
        build_episodes(synthetic_root, "val", fold=1, test_mode=True, episode_list=path)


def test_coco_test_episodes_are_uniform_by_class(build_episodes, coco_root):
    source = {"type": "CocoMasks", "data_root": coco_root, "split": "train"}
    short, long = (build_episodes(source, fold=1, test_mode=True, episodes=n) for n in (9, 100))
    assert Counter(episode.label for episode in list_episodes(long)) == {2: 50, 6: 50}
    assert list_episodes(short) == list_episodes(long)[:9]
    assert len({episode.query for episode in list_episodes(long) if episode.label == 2}) > 15


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {2: 24, 3: 3}),
        ({"balance": 1.0}, {2: 24, 3: 24}),
        ({"min_area": 65}, {2: 0, 3: 3}),
        ({"skip_classes": ["class3"]}, {2: 24, 3: 0}),
        ({"shots": 3}, {2: 24, 3: 0}),
    ],
)
def test_options_set_the_training_frequencies(options, expected, build_episodes, coco_root):
    source = {"type": "CocoMasks", "data_root": coco_root, "split": "train"}
    counts = Counter(episode.label for episode in list_episodes(build_episodes(source, **options)))
    assert {label: counts[label] for label in (2, 3)} == expected


def test_mmengines_dataset_options_and_wrappers(build_episodes, synthetic_root):
    options = {"test_mode": True, "episodes": 6}
    full = build_episodes(synthetic_root, **options)
    subset = build_episodes(synthetic_root, indices=[4, 1], lazy_init=True, **options)
    assert not hasattr(subset, "source")
    assert len(subset) == 2
    joined = ConcatDataset([full, subset])
    assert_close(get_tensors(joined[6]), get_tensors(full[4]))
    assert_close(get_tensors(RepeatDataset(subset, 2)[3]), get_tensors(full[1]))


def test_a_random_crop_of_a_support_is_repeated_until_it_has_the_object(
    build_episodes, synthetic_root
):
    crop = {"type": "RandomChoiceCrop", "crop_boxes": [(0, 0, 1, 1), (0, 0, 0.02, 0.02)]}
    steps = [{"type": "LoadImageFromFile"}, crop, {"type": "ResizeToMultiple", "size": 32}]
    dataset = build_episodes(synthetic_root, support_pipeline=steps)
    assert all(load_seeded(dataset, index, index)["support_masks"].any() for index in range(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": 4}, "no fold 4"),
        ({"shots": 40}, "no class of this fold has 41 images"),
        ({"data_root": "data"}, "Set the paths in its `source`"),
    ],
)
def test_invalid_options_are_named(options, message, build_episodes, synthetic_root):
    with pytest.raises(InputError, match=message):
        build_episodes(synthetic_root, **options)
