import ctypes
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from wsod_fss.annotations.voc import read_objects
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image
from wsod_fss.proposals import EdgeBoxes, ProposalFile, SelectiveSearch


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSOD_FSS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def image_path(synthetic_root, tmp_path):
    return shutil.copyfile(synthetic_root / "VOC2012/JPEGImages/val_0001.jpg", tmp_path / "a.jpg")


def compute_areas(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


@pytest.mark.parametrize("source_type", [SelectiveSearch, EdgeBoxes])
def test_proposals_cover_the_objects(source_type, synthetic_root, image_path):
    gt_bboxes = read_objects(synthetic_root / "VOC2012/Annotations/val_0001.xml").boxes
    boxes = source_type()(image_path) * np.float32([128, 96, 128, 96])
    assert box_iou(torch.from_numpy(gt_bboxes), torch.from_numpy(boxes)).amax(dim=1).min() > 0.7


def test_max_boxes_keeps_the_top_of_the_hierarchy_or_the_largest_boxes():
    blocks = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    image = blocks.repeat(16, axis=0).repeat(16, axis=1)
    ranked, by_area = (SelectiveSearch(order=order)(image) for order in ("rank", "area"))
    assert sorted(ranked.tolist()) == sorted(by_area.tolist())
    assert (np.diff(compute_areas(by_area)) <= 0).all()
    areas = compute_areas(ranked)
    assert np.median(areas[:20]) > 4 * np.median(areas[-20:]) and (np.diff(areas) > 0).any()
    assert np.array_equal(SelectiveSearch(max_boxes=20)(image), ranked[:20])


def test_selective_search_is_repeatable_in_threads_and_processes(synthetic_root, monkeypatch):
    paths = sorted((synthetic_root / "VOC2012/JPEGImages").glob("*.jpg"))[:16]
    source, images = SelectiveSearch("single", size=64), list(map(read_image, paths))
    expected = list(map(source, images))  # Arrays bypass the cache.
    assert min(map(len, expected)) > 5
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).srand(1234)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(source, images)), expected)

    source = SelectiveSearch("single", size=128)
    expected = list(map(source, images))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    source.prepare(paths)
    monkeypatch.setattr(SelectiveSearch, "search", pytest.fail)
    np.testing.assert_equal(list(map(source, paths)), expected)


def test_the_cache_detects_a_changed_image_or_setting(image_path, monkeypatch):
    calls, search = [], SelectiveSearch.search
    monkeypatch.setattr(SelectiveSearch, "search", lambda *a: calls.append(1) or search(*a))
    SelectiveSearch(size=90).prepare([image_path])
    first = SelectiveSearch(size=90)(image_path)
    assert len(calls) == 1
    assert len(SelectiveSearch(size=90, max_boxes=2)(image_path)) == 2 < len(first)
    assert not np.array_equal(SelectiveSearch(size=90, order="area")(image_path), first)
    Image.new("RGB", (128, 96)).save(image_path)
    assert SelectiveSearch(size=90)(image_path).tolist() == [[0, 0, 1, 1]]


def test_invalid_arguments_are_named(image_path, tmp_path):
    (tmp_path / "model.yml").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="not a structured-edge model"):
        EdgeBoxes(str(tmp_path / "model.yml"))(image_path)
    with pytest.raises(InputError, match='no order "score"'):
        SelectiveSearch(order="score")


def test_plain_opencv_is_named_with_its_repair(image_path, monkeypatch):
    monkeypatch.setattr(cv2, "ximgproc", object())
    with pytest.raises(InputError, match="--force-reinstall"):
        SelectiveSearch().prepare([image_path])


def test_a_proposal_file_gives_normalized_boxes(image_path, tmp_path):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"a.jpg": np.float32([[32, 24, 128, 48]])}))
    source = ProposalFile(tmp_path / "p.pkl")
    source.prepare([image_path])
    assert source(image_path).tolist() == [[0.25, 0.25, 1, 0.5]]
