import pytest

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

VOC_XML = "<annotation><object><name>crab</name></object></annotation>"
YOLO_ROW = "0 0.5 0.5 0.1 0.1"
COCO_DATASET = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [], "annotations": []}


def test_unrelated_hidden_and_converted_files_are_skipped(write_file, tmp_path):
    write_file("site/a.XML", VOC_XML)
    write_file("site/a.txt", YOLO_ROW)
    write_file("site/._a.xml", b"\0\5")
    write_file("site/a.tif.aux.xml", "<PAMDataset/>")
    write_file("notes.json", {"year": 2024})
    write_file("notes.txt", "")
    (tmp_path / "site/loop").symlink_to(tmp_path)
    annotations = read_annotations(tmp_path)
    assert (annotations.format_name, annotations.classes) == ("VOC", ["crab"])
    assert [image.name_candidates for image in annotations.images] == [["site/a", "a"]]


def test_a_voc_year_directory_is_read_from_annotations(write_file, tmp_path):
    write_file("Annotations/a.xml", VOC_XML)
    write_file("converted.json", COCO_DATASET)
    assert [image.name_candidates for image in read_annotations(tmp_path).images] == [["a"]]


def test_the_coco_files_of_splits_are_merged(write_file, tmp_path):
    for split in ("train", "valid"):
        write_file(f"{split}/_annotations.coco.json", COCO_DATASET)
    write_file("captions.json", {"images": [], "annotations": []})
    names = [image.name_candidates[0] for image in read_annotations(tmp_path).images]
    assert names == ["train/a.jpg", "valid/a.jpg"]


@pytest.mark.parametrize(("name", "content"), [("b.txt", YOLO_ROW), ("b.json", COCO_DATASET)])
def test_several_formats_are_rejected(write_file, tmp_path, name, content):
    write_file("a.xml", VOC_XML)
    write_file(name, content)
    with pytest.raises(InputError, match=rf"several annotation formats.*{name}"):
        read_annotations(tmp_path)


def test_paths_without_annotations_are_rejected(write_file, tmp_path):
    for path in (write_file("a.json", "[]"), write_file("a.xml", "<svg/>"), tmp_path):
        with pytest.raises(InputError, match="no annotations found"):
            read_annotations(path)
    with pytest.raises(InputError, match="cannot read"):
        read_annotations(tmp_path / "missing.json")


def test_two_files_for_one_image_are_rejected(write_file, tmp_path):
    write_file("instances.json", COCO_DATASET)
    write_file("keypoints.json", COCO_DATASET)
    with pytest.raises(InputError, match=r'keypoints\.json both annotate the image "a\.jpg"'):
        read_annotations(tmp_path)


def test_panoptic_files_are_rejected(write_file):
    path = write_file("a.json", COCO_DATASET | {"annotations": [{"segments_info": []}]})
    with pytest.raises(InputError, match="panoptic"):
        read_annotations(path)
