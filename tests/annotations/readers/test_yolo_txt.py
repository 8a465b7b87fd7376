import pytest

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

SIZE = (40, 80)
BOX_ROW = "1 0.25 0.5 0.25 0.5"
POLYGON_ROW = "1 0.125 0.25 0.375 0.25 0.375 0.75 0.125 0.75"


@pytest.mark.parametrize(
    "row",
    [BOX_ROW, f"{BOX_ROW} 0.9", POLYGON_ROW, f"{POLYGON_ROW} 0.9", "1.0\t2.5e-1  .5 .25 .5\r\n"],
)
def test_boxes_and_polygons_with_optional_confidence(write_file, row):
    [instance] = read_annotations(write_file("a.txt", row)).images[0].objects
    assert (instance.name, instance.get_box(SIZE)) == ("class 1", (10, 10, 30, 30))
    assert instance.rasterize_mask(SIZE).sum() == 400


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train/labels/classes.txt", "\ufeff#ff0000\r\nno \r\n\r\n"),
        ("train/classes.txt", "0: #ff0000\n1: no"),
        ("train/obj.names", "#ff0000\nno"),
        ("data.yaml", "names: ['#ff0000', no]"),
        ("train/dataset.yml", "names:\n  1: no\n  0: '#ff0000'"),
    ],
)
def test_class_lists(write_file, name, content):
    write_file(name, content)
    path = write_file("train/labels/a.txt", BOX_ROW)
    for annotations in map(read_annotations, (path, path.parent, path.parents[2])):
        [image] = annotations.images
        assert (annotations.classes, image.objects[0].name) == (["#ff0000", "no"], "no")


def test_each_directory_uses_its_own_class_list(write_file, tmp_path):
    for directory, names in (("a", "crab\ngull"), ("b", "gull\ncrab")):
        write_file(f"{directory}/classes.txt", names)
        write_file(f"{directory}/1.txt", BOX_ROW)
    images = read_annotations(tmp_path).images
    assert [image.objects[0].name for image in images] == ["gull", "crab"]


def test_dataset_layout_with_keypoints(write_file):
    write_file("labels/train/a.txt", f"{BOX_ROW} 0.2 0.4 2 0.3 0.6 2")
    write_file("labels/val/a.txt", "")
    write_file("train.txt", "images/train/a.jpg")
    write_file("test.txt", "")
    write_file("README.dataset.txt", "Exported 2024")
    path = write_file("data.yaml", "names: [crab, gull]\nkpt_shape: [2, 3]")
    train_image, val_image = read_annotations(path).images
    assert train_image.name_candidates == ["images/train/a", "train/a", "a"]
    assert (train_image.objects[0].get_box(SIZE), val_image.objects) == ((10, 10, 30, 30), [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("classes.txt", "crab", "line 1: class index 1 is not among the 1 classes"),
        ("classes.txt", "crab\n\ngull", "line 2: blank line"),
        ("classes.txt", "", "no class names"),
        ("data.yaml", "names: [gull, crab]", "different class names"),
        ("data.yaml", "names: crab", "not a list"),
        ("data.yaml", "names: [crab", "not valid YAML"),
        ("b.txt", "gull 0.5 0.5 0.1 0.1", "not a YOLO row"),
    ],
)
def test_invalid_files(write_file, tmp_path, name, content, message):
    write_file("classes.txt", "crab\ngull")
    write_file("a.txt", BOX_ROW)
    write_file(name, content)
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    "row", ["1 20 20 20 20", "1 0.5 0.5 nan 0.5", "1 0,5 0,5 0,1 0,1", "1 0.5"]
)
def test_names_are_readable_with_invalid_coordinates(write_file, tmp_path, row):
    write_file("annotations/a.txt", row)
    [instance] = read_annotations(tmp_path).images[0].objects
    assert instance.name == "class 1"
    with pytest.raises(InputError, match=r"a\.txt, line 1: malformed"):
        instance.get_box(SIZE)
