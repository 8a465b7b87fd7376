import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as rle

from wsod_fss.annotations.coco import locate_split, open_coco, rasterize_class_mask
from wsod_fss.errors import InputError

DATASET = {
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "categories": [{"id": 3, "name": "café"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 3}],
}


def test_open_coco_prints_nothing(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps(DATASET, ensure_ascii=False), "utf-8-sig")
    assert open_coco(tmp_path / "a.json").cats[3]["name"] == "café"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", 'no "images" list'),
        (json.dumps(DATASET | {"images": [{"id": 1}]}), 'no "file_name"'),
        (json.dumps(DATASET | {"images": DATASET["images"] * 2}), "duplicate id 1"),
        (json.dumps(DATASET | {"categories": []}), "category_id 3"),
    ],
)
def test_malformed_files(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        open_coco(tmp_path / "a.json")


@pytest.mark.parametrize("year", [2014, 2017])
def test_layouts(tmp_path, year):
    expected = tmp_path / f"annotations/instances_val{year}.json", tmp_path / f"val{year}"
    expected[0].parent.mkdir()
    expected[0].touch()
    expected[1].mkdir()
    assert locate_split(tmp_path, "val") == expected
    with pytest.raises(InputError, match="--data-root"):
        locate_split(tmp_path, "train")


@given(arrays(np.bool_, (5, 7)))
def test_compressed_and_uncompressed_rle(mask):
    flat = mask.ravel("F").tolist()
    runs = [0] * flat[0] + [len(list(run)) for _, run in groupby(flat)]
    compressed = rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    for counts in (runs, compressed):
        annotation = {"segmentation": {"size": [5, 7], "counts": counts}}
        assert np.array_equal(rasterize_class_mask([annotation], (5, 7)), mask)
        with pytest.raises(InputError, match="RLE size"):
            rasterize_class_mask([annotation], (7, 5))


def test_objects_cover_crowds_and_degenerate_polygons_are_empty():
    annotations = [
        {"segmentation": [[1, 1, 5, 5], [0, 0, 4, 0, 4, 4, 0, 4]]},
        {"segmentation": [[2, 0, 6, 0, 6, 4, 2, 4]], "iscrowd": 1},
        {"segmentation": [[6, 1, 7, 3]]},
    ]
    assert rasterize_class_mask(annotations, (4, 8)).tolist() == [[1, 1, 1, 1, 255, 255, 0, 0]] * 4


def test_repeated_annotation_ids_are_renumbered(tmp_path):
    dataset = DATASET | {"annotations": DATASET["annotations"] * 3}
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    assert list(open_coco(tmp_path / "a.json").anns) == [1, 2, 3]


def test_a_crowd_is_ignored_even_without_single_objects():
    crowd = {"segmentation": {"size": [1, 4], "counts": [1, 2, 1]}, "iscrowd": 1, "attributes": {}}
    assert rasterize_class_mask([crowd], (1, 4)).tolist() == [[0, 255, 255, 0]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(arrays(np.int64, st.tuples(st.integers(3, 8), st.just(2)), elements=st.integers(-80, 600)))
def test_polygons_equal_the_pycocotools_mask(tenths):
    polygon = (tenths / 10).ravel().tolist()
    expected = rle.decode(rle.frPyObjects([polygon], 40, 50))[..., 0]
    assert np.array_equal(rasterize_class_mask([{"segmentation": [polygon]}], (40, 50)), expected)


def test_a_polygon_far_from_the_origin():
    mask = rasterize_class_mask(
        [{"segmentation": [[2040, 1030, 2060, 1030, 2060, 1040, 2040, 1040]]}], (1100, 2100)
    )
    assert mask.sum() == mask[1030:1040, 2040:2060].sum() == 200
