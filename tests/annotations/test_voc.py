import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from wsod_fss.annotations import voc
from wsod_fss.errors import InputError

XML = """<annotation><object><name> person </name><difficult>1</difficult>
<part><name>hand</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>6</xmax><ymax>6</ymax></bndbox></part>
<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>"""


def test_objects_are_continuous_and_parts_are_skipped(tmp_path):
    (tmp_path / "a.xml").write_text(XML)
    names, boxes, difficult = voc.read_objects(tmp_path / "a.xml")
    assert (names, boxes.tolist(), difficult.tolist()) == (["person"], [[0, 1.5, 30, 40]], [True])
    (tmp_path / "a.xml").write_text("<annotation/>")
    assert voc.read_objects(tmp_path / "a.xml").boxes.shape == (0, 4)


@pytest.mark.parametrize(("old", "new"), [("30", "text"), ("30", "-5"), ("bndbox", "other")])
def test_names_are_readable_with_invalid_boxes(tmp_path, old, new):
    (tmp_path / "a.xml").write_text(XML.replace(old, new))
    assert voc.read_object_names(tmp_path / "a.xml") == [("person", True)]
    with pytest.raises(InputError, match=r"a\.xml, object 1: .*<bndbox>"):
        voc.read_objects(tmp_path / "a.xml")


def test_malformed_xml_names_the_line(tmp_path):
    (tmp_path / "a.xml").write_text(XML[:-5])
    with pytest.raises(InputError, match=r"a\.xml: malformed.*line 3"):
        voc.read_object_names(tmp_path / "a.xml")


def test_splits(tmp_path):
    with pytest.raises(InputError, match="--data-root"):
        voc.read_split(tmp_path / "VOC2007", "Main", "val")
    path = tmp_path / "ImageSets" / "Main" / "val.txt"
    path.parent.mkdir(parents=True)
    path.write_bytes("\ufeff000005 \r\n\r\n# comment\r\n000002".encode())
    assert voc.read_split(tmp_path, "Main", "val") == ["000005", "000002"]
    with pytest.raises(InputError, match="one of: val"):
        voc.read_split(tmp_path, "Main", "test")
    for content, message in [(b"a\nb\na", "line 3"), (b"a -1", "not one id"), (b"\n", "empty")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            voc.read_split(tmp_path, "Main", "val")


def test_label_maps(tmp_path):
    labels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = Image.fromarray(labels)
    image.save(tmp_path / "grayscale.png")
    image.putpalette(voc.get_voc_palette().tobytes())
    image.save(tmp_path / "palette.png")
    image.convert("RGB").save(tmp_path / "rgb.png")
    assert np.array_equal(voc.read_label_map(tmp_path / "grayscale.png"), labels)
    assert np.array_equal(voc.read_label_map(tmp_path / "palette.png"), labels)
    with pytest.raises(InputError, match="no class indices"):
        voc.read_label_map(tmp_path / "rgb.png")
    assert voc.get_voc_palette()[[1, 15, 255]].tolist() == [
        [128, 0, 0],
        [192, 128, 128],
        [224, 224, 192],
    ]


def test_result_files_are_one_based(tmp_path):
    detections = (np.array([[0, 1, 30, 40.0]]), np.array([2e-9]), np.array([1]))
    no_detections = (np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    voc.write_result_files(
        tmp_path, "test", ["cat", "dog"], ["a", "b"], [no_detections, detections]
    )
    assert (tmp_path / "comp4_det_test_cat.txt").read_text() == ""
    assert (tmp_path / "comp4_det_test_dog.txt").read_text() == "b 2e-09 1.00 2.00 30.00 40.00\n"


def test_sbd_label_maps(tmp_path):
    labels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    ground_truth = {"Boundaries": [], "Segmentation": labels, "CategoriesPresent": [1, 2]}
    savemat(tmp_path / "a.mat", {"GTcls": ground_truth}, do_compression=True)
    label_map = voc.read_label_map(tmp_path / "a.mat")
    assert label_map.dtype == np.uint8 and np.array_equal(label_map, labels)
    for content in ({"GTinst": ground_truth}, {"GTcls": {"Segmentation": labels + 300.0}}):
        savemat(tmp_path / "a.mat", content)
        with pytest.raises(InputError, match=r"a\.mat: no GTcls\.Segmentation"):
            voc.read_label_map(tmp_path / "a.mat")
