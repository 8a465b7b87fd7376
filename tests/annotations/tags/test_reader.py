"""Tags from annotation files. The coordinates are invalid, as tags must not depend on them."""

import json

import pytest

from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.errors import InputError

NAMES = A, B, C = ["000005.jpg", "IMG_0031.jpg", "trip/café.png"]


def format_coco(file_names):
    pairs = [(0, 0), (0, 1), (1, 1)]
    content = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(["cat", "dog", "cow"])],
        "annotations": [{"id": 0, "image_id": i, "category_id": c, "bbox": [-1]} for i, c in pairs],
    }
    return json.dumps(content)


def format_voc(*names, extra=""):
    objects = "".join(f"<object><name>{name}</name></object>" for name in names)
    return f"<annotation>{extra}{objects}</annotation>"


def format_labelme(name, flags, labels=()):
    shapes = [{"label": label, "points": []} for label in labels]
    return json.dumps({"imagePath": name, "flags": flags, "shapes": shapes})


SOURCES = {
    "coco.json": {"coco.json": format_coco([f"images/3fa91c07-{A}", B, C])},
    "cvat.xml": {
        "cvat.xml": f'<annotations><image name="{A}"><tag label="cat"/><box label="dog"/></image>'
        f'<image name="{B}"><tag label="dog"/></image><image name="{C}"/></annotations>'
    },
    "voc": {
        "voc/Annotations/000005.xml": format_voc("cat", "dog"),
        "voc/Annotations/IMG_0031.xml": format_voc("dog", extra=f"<filename>{A}</filename>"),
        "voc/Annotations/renamed.xml": format_voc(extra=f"<filename>{C}</filename>"),
    },
    "labels": {
        "data.yaml": "names: [cat, dog]",
        "labels/000005.txt": "0 9 9 9 9\n1 9 9 9 9",
        "labels/IMG_0031.txt": "1 9 9 9 9",
        "labels/trip/café.txt": "",
    },
    "labelme": {
        "labelme/1.json": format_labelme(A, {"cat": True}, ["dog", "__ignore__"]),
        "labelme/2.json": format_labelme(B, {"cat": False, "dog": True}),
        "labelme/3.json": format_labelme(C, {"cat": False, "dog": False}),
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_format_gives_the_same_tags(image_directory, tmp_path, write_files, source):
    table = read_tags(image_directory, write_files(tmp_path, SOURCES[source]) / source)
    assert (table.classes, table.tags.tolist()) == (["cat", "dog"], [[1, 1], [0, 1], [0, 0]])
    assert [image.name for image in table.images] == NAMES


def test_a_class_with_only_difficult_objects_is_unknown(image_directory, tmp_path, write_files):
    difficult = "<object><name>cat</name><difficult>1</difficult></object>"
    contents = {
        "000005.xml": format_voc("cat", extra=difficult),
        "IMG_0031.xml": format_voc(extra=difficult),
    }
    assert read_tags(image_directory, write_files(tmp_path, contents)).tags.tolist() == [[1], [-1]]


def test_missing_images_and_unused_classes(image_directory, tmp_path, write_files):
    path = write_files(tmp_path, {"a.json": format_coco([A, B, "deleted.jpg"])}) / "a.json"
    with pytest.raises(InputError, match=r'"deleted\.jpg" not found.*--skip-missing'):
        read_tags(image_directory, path)
    table = read_tags(image_directory, path, skip_missing=True)
    assert table.tags.tolist() == [[1, 1], [0, 1]]
    assert [note.rpartition(": ")[2] for note in table.notes] == ["cow.", f"{C}.", "deleted.jpg."]
