"""Datasets of a user's own files."""

import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from wsod_fss.datasets import CustomMasks, CustomTagDataset
from wsod_fss.errors import InputError

PIPELINE = [{"type": "LoadImageFromFile"}, {"type": "PackTagInputs"}]
FOREGROUND = np.zeros((24, 32), bool)
FOREGROUND[4:20, 10:30] = True


def read_tags(dataset):
    return {info["img_id"]: info["gt_tags"] for info in dataset.list_data_infos()}


@pytest.fixture
def data_root(tmp_path, save_image):
    for name in ("a.jpg", "b.png", "night/c.v2.jpg"):
        save_image(tmp_path / "images" / name)
    return tmp_path


@pytest.fixture
def build_tag_dataset(data_root):
    def build(**options):
        defaults = {"data_root": data_root, "data_prefix": {"img": "images"}, "pipeline": PIPELINE}
        return CustomTagDataset(**defaults | options)

    return build


def test_a_csv_file_gives_sorted_classes(build_tag_dataset, data_root):
    (data_root / "tags.csv").write_text("image,tags\na.jpg,gull\nb.png,gull;crab\nc.v2.jpg,\n")
    dataset = build_tag_dataset(ann_file="tags.csv")
    assert dataset.metainfo["classes"] == ("crab", "gull")
    assert read_tags(dataset) == {"a.jpg": [0, 1], "b.png": [1, 1], "night/c.v2.jpg": [0, 0]}
    assert dataset[1]["data_samples"].gt_tags.tolist() == [1, 1]
    assert list(read_tags(build_tag_dataset(ann_file="tags.csv", limit=1))) == ["a.jpg"]


def test_class_directories(build_tag_dataset, data_root, save_image):
    for index, name in enumerate(["gull/1.jpg", "crab/2.jpg", "none/3.jpg"]):
        save_image(data_root / "train" / name, np.full((24, 32), 50 * index, np.uint8))
    tags = read_tags(build_tag_dataset(data_prefix={"img": "train"}))
    assert tags == {"crab/2.jpg": [1, 0], "gull/1.jpg": [0, 1], "none/3.jpg": [0, 0]}


def test_given_classes_fix_the_order_even_if_one_is_missing(build_tag_dataset, data_root):
    (data_root / "val.csv").write_text("image,tags\na.jpg,Gull\nb.png,crab\n")
    dataset = build_tag_dataset(ann_file="val.csv", metainfo={"classes": ["gull", "seal", "crab"]})
    assert read_tags(dataset) == {"a.jpg": [1, 0, 0], "b.png": [0, 0, 1]}
    with pytest.raises(InputError, match=r'val.csv: "crab" is not among the classes'):
        build_tag_dataset(ann_file="val.csv", metainfo={"classes": ["gull"]})


@pytest.mark.parametrize("test_mode", [False, True])
def test_coco_boxes_are_read_in_test_mode_only(test_mode, coco_root):
    dataset = CustomTagDataset(
        data_root=coco_root,
        data_prefix={"img": "train2017"},
        ann_file="annotations/instances_train2017.json",
        pipeline=PIPELINE,
        test_mode=test_mode,
    )
    sample = dataset[0]["data_samples"]
    assert sample.gt_tags.tolist() == [1, 1] + [0] * 6
    if test_mode:
        assert sample.gt_instances.bboxes.tolist() == [[0, 0, 8, 8], [10, 4, 30, 20]]
        assert sample.gt_instances.labels.tolist() == [1, 0]
        assert sample.ignored_instances.bboxes.tolist() == [[0, 16, 8, 24]]
    else:
        assert sample.keys() == ["gt_tags"]


def test_voc_boxes_follow_the_given_class_order(build_tag_dataset, data_root):
    box = "<bndbox><xmin>3</xmin><ymin>5</ymin><xmax>20</xmax><ymax>22</ymax></bndbox>"
    (data_root / "xml").mkdir()
    for stem, objects in {"a": [("crab", 0), ("gull", 1)], "b": []}.items():
        items = [
            f"<object><name>{n}</name><difficult>{d}</difficult>{box}</object>" for n, d in objects
        ]
        (data_root / f"xml/{stem}.xml").write_text(f"<annotation>{''.join(items)}</annotation>")
    dataset = build_tag_dataset(
        ann_file="xml", test_mode=True, metainfo={"classes": ["gull", "seal", "crab"]}
    )
    first, second = (dataset[index]["data_samples"] for index in range(2))
    assert first.gt_instances.bboxes.tolist() == [[2, 4, 20, 22]]
    assert (first.gt_instances.labels.item(), first.ignored_instances.labels.item()) == (2, 0)
    assert len(second.gt_instances) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ann_file": "train.csv"}, r"train\.csv: .*[Nn]o such file"),
        ({"ann_file": "train.json"}, r"train\.json: .*[Nn]o such file"),
        ({"data_prefix": {"img": "train"}}, "train: no such file or directory"),
        ({"data_prefix": {"img_path": "images"}}, 'only the key "img"'),
    ],
)
def test_a_missing_tag_input_is_named_in_one_line(options, message, build_tag_dataset):
    with pytest.raises(InputError, match=rf"\A.*{message}.*\Z"):
        build_tag_dataset(**options)


@pytest.mark.parametrize("names", ["crab\ngull\n", "_background_\ncrab\ngull\n"])
def test_label_maps(names, data_root, save_image, build_episodes):
    labels = np.resize(np.uint8([0, 1, 2, 255]), (24, 32))
    for name in ("a", "night/c.v2"):
        save_image(data_root / f"masks/{name}.png", labels)
    (data_root / "classes.txt").write_text(names)
    dataset = build_episodes({"type": "CustomMasks", "data_root": data_root}, test_mode=True)
    assert dataset.metainfo["classes"] == ("crab", "gull")
    assert dataset.ids_by_label == {label: ["a.jpg", "night/c.v2.jpg"] for label in (1, 2)}
    assert dataset.source.load_mask("a.jpg", 2)[0, :4].tolist() == [0, 0, 1, 255]
    assert dataset[0]["data_samples"].gt_sem_seg.data.shape == (1, 24, 32)


GRAY = Image.fromarray(FOREGROUND * np.uint8(255))
BINARY_MASKS = {
    "gray.png": GRAY,
    "labels.png": Image.fromarray(FOREGROUND.view(np.uint8)),
    "1bit.png": GRAY.convert("1"),
    "palette.png": GRAY.convert("P"),
    "16bit.png": Image.fromarray(FOREGROUND * np.uint16(65535)),
    "rgb.png": GRAY.convert("RGB"),
    "red.png": Image.fromarray(FOREGROUND[..., None] * np.uint8([128, 0, 0])),
    "alpha.png": Image.fromarray(FOREGROUND[..., None] * np.uint8([0, 0, 0, 255])),
    "antialiased.png": GRAY.filter(ImageFilter.GaussianBlur(0.6)),
    "lossy.jpg": GRAY,
}


@pytest.mark.parametrize("name", BINARY_MASKS)
def test_binary_masks(name, data_root):
    (data_root / "masks").mkdir()
    BINARY_MASKS[name].save(data_root / f"masks/a{name[-4:]}")
    source = CustomMasks(data_root, classes=["crack"])
    assert np.array_equal(source.load_mask("a.jpg", 1), FOREGROUND)
    assert source.compute_areas({1}) == {("a.jpg", 1): 320}


def test_one_class_keeps_its_ignored_pixels(data_root, save_image):
    save_image(data_root / "masks/a.png", labels := np.resize(np.uint8([0, 1, 255]), (24, 32)))
    assert np.array_equal(CustomMasks(data_root, classes=["crack"]).load_mask("a.jpg", 1), labels)


def test_coco_masks(coco_root):
    source = CustomMasks(coco_root, "train2017", "annotations/instances_train2017.json")
    first, second = (source.classes.index(name) + 1 for name in ("class1", "class2"))
    assert np.array_equal(source.load_mask("00.jpg", first), FOREGROUND)
    assert source.load_mask("00.jpg", second)[::10, 0].tolist() == [1, 0, 255]
    assert source.compute_areas({first}) == {(f"{i:02d}.jpg", first): 320 for i in (0, 8, 16)}


@pytest.mark.parametrize("masks", ["images", "."])
def test_labelme_files_beside_png_images(masks, data_root):
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": points}
        for label, points in [("crab", [[10, 4], [30, 20]]), ("__ignore__", [[0, 0], [5, 5]])]
    ]
    (data_root / "images/b.json").write_text(json.dumps({"imagePath": "b.png", "shapes": shapes}))
    source = CustomMasks(data_root, masks=masks)
    assert (source.classes, source.img_ids) == (("crab",), ["b.png"])
    assert source.load_mask("b.png", 1)[[0, 10, 22], [0, 20, 20]].tolist() == [255, 1, 0]


@pytest.mark.parametrize(
    ("mask_name", "options", "message"),
    [
        ("a", {"masks": "labels"}, "labels: no such file or directory"),
        ("a", {"images": "train"}, "train: no such file or directory"),
        ("a", {}, r"classes\.txt: no class names"),
        ("a_mask", {"classes": "abc"}, r'a_mask\.png: no image "a_mask" under'),
        ("a", {"classes": "ab"}, r"a\.png has the label 3, but there are 2 classes"),
        ("a", {"classes": "a"}, r"a\.png has the label 3"),
    ],
)
def test_a_faulty_mask_input_is_named_in_one_line(
    mask_name, options, message, data_root, save_image
):
    save_image(data_root / f"masks/{mask_name}.png", FOREGROUND * np.uint8(3))
    with pytest.raises(InputError, match=rf"\A.*{message}.*\Z"):
        CustomMasks(data_root, **options).compute_areas({1})
