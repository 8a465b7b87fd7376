import json
from pathlib import Path

import pytest
from PIL import Image

from wsod_fss.annotations.model_labels import CHECKSUM_KEY, compute_checksum
from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.errors import InputError


@pytest.fixture(autouse=True)
def annotated_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for stem in "abcd":
        Image.new("RGB", (40, 20)).save(f"photos/{stem}.png")
    Path("table.csv").write_text("image,tags\na,cat;dog\nb,dog\nc,cat\n")


def read_with_boxes(boxes, tags="table.csv", **fields):
    """`boxes` maps a stem to (class, xywh) pairs; `fields` are added to every image entry."""
    names = sorted({name for row in boxes.values() for name, _ in row})
    content = {
        "categories": [{"id": name, "name": name} for name in names],
        "images": [{"id": stem, "file_name": f"{stem}.png", **fields} for stem in boxes],
        "annotations": [
            {"image_id": stem, "category_id": name, "bbox": box}
            for stem, row in boxes.items()
            for name, box in row
        ],
    }
    Path("boxes.json").write_text(json.dumps(content))
    return read_tags("photos", tags, boxes="boxes.json")


def test_boxes_replace_tags_and_add_images_and_classes():
    box = [10, 5, 50, 10]
    table = read_with_boxes({"a": [("Cat", box)], "d": [("dog", box), ("owl", box)]})
    assert table.classes == ["cat", "dog", "owl"]
    assert table.tags.tolist() == [[1, 0, 0], [0, 1, -1], [1, 0, -1], [0, 1, 1]]
    assert table.boxes[table.images[0]] == [("cat", (0.25, 0.25, 1.0, 0.75), False)]
    assert "removed tags without a box: dog in a.png" in "".join(table.notes)


def test_an_unfinished_annotation_task_keeps_its_tags():
    table = read_with_boxes({"a": [("cat", [0, 0, 9, 9])], "b": [], "c": [("cat", [90, 0, 9, 9])]})
    assert table.tags.tolist() == [[1, 1], [0, 1], [1, 0]] and len(table.boxes) == 1


def test_an_export_counts_only_after_an_edit():
    exported = [("cat", [1, 2, 3, 4])]
    fields = {CHECKSUM_KEY: compute_checksum(exported)}
    table = read_with_boxes({"a": exported, "b": [("cat", [1, 2, 3, 5])], "c": []}, None, **fields)
    assert table.tags[:, 0].tolist() == [-1, 1, 0, -1]
    with pytest.raises(InputError, match=r"no usable box \(ignored unedited"):
        read_with_boxes({"a": exported}, None, **fields)


def test_boxes_follow_a_resized_image_but_not_a_rotated_one():
    boxes = {"a": [("cat", [0, 0, 40, 20])]}
    table = read_with_boxes(boxes, width=80, height=40)
    assert table.boxes[table.images[0]][0].xyxy == (0, 0, 0.5, 0.5)
    with pytest.raises(InputError, match=r"annotates 20 x 40 px, but a\.png is 40 x 20"):
        read_with_boxes(boxes, width=20, height=40)


def test_two_entries_of_one_image_are_refused():
    boxes = {"a": [("cat", [0, 0, 9, 9])], "A": [("dog", [0, 0, 9, 9])]}
    with pytest.raises(InputError, match=r'both annotate "A\.png"'):
        read_with_boxes(boxes)
