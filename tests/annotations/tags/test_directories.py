import os

import numpy as np
import pytest
from PIL import Image

from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.errors import InputError


def get_present_tags(table):
    return {
        image.name: [table.classes[index] for index in np.flatnonzero(states == 1)]
        for image, states in zip(table.images, table.tags, strict=True)
    }


@pytest.fixture
def write_tree(tmp_path, write_files):
    return lambda *names: write_files(tmp_path, {name: name for name in names})


def test_top_level_directories_are_classes(tmp_path, write_files):
    contents = {"cat/a.jpg": "1", "dog/b.jpg": "1", "dog/x/c.jpg": "2", "None/d.jpg": "3"}
    write_files(tmp_path, contents | {"e.jpg": "4", "model/f.png": "5"})
    table = read_tags(tmp_path, exclude_paths=[tmp_path / "model"])
    expected = {"cat/a.jpg": ["cat", "dog"], "dog/x/c.jpg": ["dog"], "None/d.jpg": []}
    assert get_present_tags(table) == expected
    assert "dog/b.jpg" in table.notes[0] and "e.jpg" in table.notes[1]


@pytest.mark.parametrize(
    "splits",
    [("train", "valid"), ("train2017", "val2017"), ("Training Set", "seg_test"), ("trainA", "dev")],
)
def test_split_directories_are_merged(write_tree, splits):
    expected = {
        f"{splits[0]}/cat/a.jpg": ["cat"],
        f"{splits[0]}/none/b.jpg": [],
        f"{splits[1]}/cat/c.jpg": ["cat"],
    }
    assert get_present_tags(read_tags(write_tree(*expected))) == expected


@pytest.mark.parametrize("other", ["extra", "test"])
def test_another_directory_next_to_splits_must_be_excluded(write_tree, other):
    root = write_tree("train/cat/a.jpg", "train/dog/b.jpg", f"{other}/c.jpg")
    with pytest.raises(InputError, match=f"suggest splits, but .'{other}'.*--exclude"):
        read_tags(root)
    assert read_tags(root, exclude=other).classes == ["cat", "dog"]


def test_a_class_may_be_named_like_a_split(write_tree):
    root = write_tree("train/a.jpg", "train/old/b.jpg", "valve/c.jpg")
    assert read_tags(root).classes == ["train", "valve"]


def test_a_symlinked_directory_is_a_second_tag(write_tree):
    root = write_tree("crab/a.jpg", "gull/b.jpg")
    (root / "bird").symlink_to(root / "gull")
    expected = {"crab/a.jpg": ["crab"], "gull/b.jpg": ["bird", "gull"]}
    assert get_present_tags(read_tags(root)) == expected


def test_a_non_utf8_directory_name_is_escaped(write_files, tmp_path):
    write_files(tmp_path, {os.fsdecode(b"caf\xe9/a.jpg"): ""})
    assert read_tags(tmp_path).classes == [r"caf\xe9"]


@pytest.mark.parametrize("mask_name", ["a.png", "a_mask.png", "mask-a.tif", "masks/a.png"])
def test_a_mask_next_to_its_image_must_be_excluded(write_tree, mask_name):
    root = write_tree("cat/a.jpg", f"cat/{mask_name}")
    mask = np.zeros((32, 32), np.uint8)
    mask[8:20, 8:20] = 255
    Image.fromarray(mask).save(root / "cat" / mask_name)
    with pytest.raises(InputError, match=f"{mask_name} appears to be the mask of cat/a.jpg"):
        read_tags(root)
    assert get_present_tags(read_tags(root, exclude=["*.png", "*.tif"])) == {"cat/a.jpg": ["cat"]}


def test_a_textured_image_with_the_same_stem_is_not_a_mask(write_tree):
    root = write_tree("cat/a.jpg")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(root / "cat/a.png")
    assert list(get_present_tags(read_tags(root))) == ["cat/a.jpg", "cat/a.png"]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a.jpg"], {}, "--tags"),
        (["train/a.jpg", "test/b.jpg"], {}, "suggest splits"),
        (["cat/a.jpg", "none/a.jpg"], {}, "identical, but one is negative"),
        (["Background/a.jpg"], {}, '--negative-tag "background"'),
        (["cat/a.jpg"], {"tag_column": "cat"}, "need a table"),
        (["cat/a.jpg"], {"unlisted": "present"}, 'unlisted is "present"'),
    ],
)
def test_invalid_layouts_are_refused(tmp_path, write_files, names, options, message):
    with pytest.raises(InputError, match=message):
        read_tags(write_files(tmp_path, dict.fromkeys(names, "identical")), **options)
