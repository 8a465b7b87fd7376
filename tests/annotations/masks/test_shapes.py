import json

import numpy as np
import pytest
from PIL import Image

from wsod_fss.annotations.masks.supports import read_supports
from wsod_fss.errors import InputError

IMAGE = np.zeros((48, 64, 3), np.uint8)
CRAB_BOX, GULL_BOX, NESTED_BOX = (8, 10, 32, 30), (42, 30, 58, 40), (16, 16, 24, 24)
CRAB_RLE = {"size": [48, 64], "counts": [394, *[20, 28] * 23, 20, 1554]}


@pytest.fixture(autouse=True)
def support_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("support.jpg")


def create_polygon(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def create_labelme_shape(label, box, shape_type="polygon"):
    x1, y1, x2, y2 = box
    points = box if shape_type != "polygon" else create_polygon(x1, y1, x2 - 1, y2 - 1)
    return {
        "label": label,
        "shape_type": shape_type,
        "points": np.reshape(points, (-1, 2)).tolist(),
    }


def write_json(path, content):
    with open(path, "w") as file:  # noqa: PTH123
        json.dump(content, file)
    return path


def write_labelme(*shapes, **fields):
    return write_json("a.json", {"shapes": shapes, "imageHeight": 48, "imageWidth": 64} | fields)


def write_coco(*annotations, file_names=("support.jpg",), size=(48, 64)):
    images = [
        {"id": index, "file_name": name, "height": size[0], "width": size[1]}
        for index, name in enumerate(file_names)
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(["crab", "gull", "cow"])]
    annotations = [{"id": 0, "image_id": 0, "category_id": 0} | entry for entry in annotations]
    return write_json(
        "a.json", {"images": images, "categories": categories, "annotations": annotations}
    )


def count_pixels(mask, name=None, image="support.jpg"):
    """Return each class's pixel count, and the count of ignored pixels under the key 255."""
    support_set = read_supports([(image, mask, name)])
    counts = np.bincount(support_set.shots[0].labels.ravel(), minlength=256).tolist()
    ignored = {255: counts[255]} if counts[255] else {}
    return dict(zip(support_set.names, counts[1:], strict=False)) | ignored


def test_labelme_boxes_are_ignored_in_a_class_with_polygons():
    path = write_labelme(
        create_labelme_shape("Crab", CRAB_BOX),
        create_labelme_shape("crab", (0, 40, 5, 42), "rectangle"),
        create_labelme_shape("cup", (50, 35, 45, 32), "rectangle"),
        create_labelme_shape("table", GULL_BOX, "rectangle"),
        create_labelme_shape("__ignore__", (8, 10, 10, 12)),
    )
    assert count_pixels(path) == {"Crab": 476, "cup": 15, "table": 145, 255: 14}
    assert read_supports([(IMAGE, path)]).shots[0].box_labels == {2, 3}
    assert count_pixels(path, "CUP") == {"CUP": 15, 255: 14}


@pytest.mark.parametrize("label", ["_background_", "__background__", "Background"])
def test_a_background_shape_is_a_hole(label):
    shapes = create_labelme_shape("crab", CRAB_BOX), create_labelme_shape(label, NESTED_BOX)
    assert count_pixels(write_labelme(*shapes)) == {"crab": 416}


@pytest.mark.parametrize("label", ["", " ", None])
def test_an_empty_label_is_the_default_class(label):
    shapes = create_labelme_shape(label, CRAB_BOX), create_labelme_shape("gull", GULL_BOX)
    assert count_pixels(write_labelme(*shapes)) == {"object": 480, "gull": 160}


def test_later_labelme_shapes_are_in_front_unless_they_hide_a_shape():
    crab = create_labelme_shape("crab", CRAB_BOX)
    path = write_labelme(create_labelme_shape("gull", (30, 10, 34, 12)), crab)
    assert count_pixels(path) == {"gull": 4, "crab": 480}
    path = write_labelme(create_labelme_shape("gull", NESTED_BOX), crab)
    assert count_pixels(path) == {"gull": 64, "crab": 416}


def test_two_classes_with_one_outline_need_a_name():
    path = write_labelme(*(create_labelme_shape(name, CRAB_BOX) for name in ("crab", "animal")))
    with pytest.raises(InputError, match='cover all of "crab"'):
        count_pixels(path)
    assert count_pixels(path, "crab") == {"crab": 480}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"imageHeight": 40}, "size is 64 x 40"),
        ({"shapes": []}, "empty"),
        ({"shapes": [create_labelme_shape("a", (70, 50, 80, 60))]}, "empty"),
        ({"shapes": [{"label": "a"}]}, "shape 1: malformed.*points"),
        ({"shapes": [create_labelme_shape("a", CRAB_BOX, "line")]}, "shape 1: .*no area"),
    ],
)
def test_invalid_labelme_supports(fields, message):
    with pytest.raises(InputError, match=message):
        count_pixels(write_labelme(create_labelme_shape("crab", CRAB_BOX), **fields))


@pytest.mark.parametrize("order", [1, -1])
def test_nested_coco_objects_are_independent_of_annotation_order(order):
    annotations = [
        {"category_id": 1, "segmentation": [create_polygon(28, 16, 36, 24)]},
        {"segmentation": [create_polygon(*CRAB_BOX)]},
    ]
    assert count_pixels(write_coco(*annotations[::order])) == {"gull": 64, "crab": 448}


def test_a_crowd_is_ignored_only_in_a_class_with_single_objects():
    crowd = {"segmentation": CRAB_RLE, "iscrowd": 1}
    single = {"segmentation": [create_polygon(*NESTED_BOX)]}
    assert count_pixels(write_coco(single, crowd)) == {"crab": 64, 255: 416}
    assert count_pixels(write_coco(crowd)) == {"crab": 480}
    brush_mask = crowd | {"attributes": {"occluded": False}}
    assert count_pixels(write_coco(single, brush_mask)) == {"crab": 480}


def test_keypoints_give_a_box():
    path = write_coco({"keypoints": [10, 12, 2, 30, 12, 2, 20, 28, 1, 0, 0, 0]})
    [shot] = read_supports([("support.jpg", path)]).shots
    assert shot.box_labels == {1} and shot.labels.sum() == shot.labels[12:28, 10:30].sum() == 320
    with pytest.raises(InputError, match="only keypoints"):
        count_pixels(write_coco({"keypoints": [10, 12, 2]}))


@pytest.mark.parametrize(
    ("declared_size", "box", "expected_box"),
    [
        ((48, 64), (6, 36, 26, 60), (6, 36, 26, 60)),
        ((64, 48), (6, 36, 26, 60), (6, 36, 26, 60)),
        ((48, 64), CRAB_BOX, (18, 8, 38, 32)),
        ((64, 48), CRAB_BOX, CRAB_BOX),
        ((0, 0), GULL_BOX, (8, 42, 18, 58)),
    ],
)
def test_coordinates_of_an_exif_rotated_image(declared_size, box, expected_box):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(IMAGE).save("support.jpg", exif=exif)
    path = write_coco({"segmentation": [create_polygon(*box)]}, size=declared_size)
    x1, y1, x2, y2 = expected_box
    expected = np.zeros((64, 48), np.uint8)
    expected[y1:y2, x1:x2] = 1
    assert np.array_equal(read_supports([("support.jpg", path)]).shots[0].labels, expected)


@pytest.mark.parametrize(
    "file_name",
    ["support", "C:\\x\\SUPPORT.JPG", "images/3fa91c07-support.jpg", "x/sup%70ort.jpg"],
)
def test_spellings_of_the_image_name(file_name):
    path = write_coco({"bbox": [8, 10, 24, 20]}, file_names=[file_name, "support.png"])
    assert count_pixels(path) == {"crab": 480}


def test_the_image_entry_must_be_unique(tmp_path):
    annotation = {"bbox": [8, 10, 24, 20]}
    path = write_coco(annotation, file_names=[f"{tmp_path.name}/support.jpg", "b/support.jpg"])
    assert count_pixels(path) == {"crab": 480}
    with pytest.raises(InputError, match='no "cow" shape'):
        count_pixels(path, "cow")
    with pytest.raises(InputError, match="as a path"):
        count_pixels(path, image=IMAGE)
    with pytest.raises(InputError, match="2 entries"):
        count_pixels(write_coco(annotation, file_names=["a/support.jpg", "b/support.jpg"]))
    with pytest.raises(InputError, match="no entries"):
        count_pixels(write_coco(annotation, file_names=["other.jpg"]))


def test_cvat_z_order_precedes_area(tmp_path):
    (tmp_path / "a.xml").write_text(
        '<annotations><image name="support.jpg" width="64" height="48">'
        '<polygon label="crab" points="8,10;32,10;32,30;8,30" z_order="1"/>'
        '<mask label="gull" rle="0, 64" left="28" top="16" width="8" height="8" z_order="0"/>'
        "</image></annotations>"
    )
    assert count_pixels("a.xml") == {"crab": 480, "gull": 32}


def test_yolo_file_or_directory(tmp_path):
    (tmp_path / "classes.txt").write_text("crab\ngull\n")
    (tmp_path / "support.txt").write_text("0 0.125 0.208333 0.5 0.208333 0.5 0.625 0.125 0.625\n")
    (tmp_path / "other.txt").write_text("1 0.78125 0.729167 0.25 0.208333\n")
    assert count_pixels("support.txt") == count_pixels(tmp_path) == {"crab": 480}
    assert count_pixels("other.txt") == {"gull": 160}
