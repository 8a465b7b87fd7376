"""The project's files, as the command line's readers see them."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wsod_fss.annotations.masks.supports import read_supports
from wsod_fss.annotations.readers import read_annotations
from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.annotations.tags.spreadsheets import read_rows
from wsod_fss.app.annotation import Annotation, NamedBox, encode_masks
from wsod_fss.app.project import Project
from wsod_fss.app.tag_file import convert_tag_table, format_tag_file, read_tag_file
from wsod_fss.errors import InputError

SIZE = (120, 160)
BOX = Annotation(SIZE, [NamedBox("cat", [20.5, 30, 70, 80])])
IMAGE_NAMES = ["=1+1.png", "#2.png", " 3.png", "sub/4, é.png", "4, é.png", "-5.png"]
CLASS_NAMES = ["object", "notes", "=cmd()", "a;b,c", "red", "car", "red car", '"x"', "1", "猫"]


@pytest.fixture
def project(image_directory, tmp_path):
    with closing(Project(tmp_path / "project", image_directory)) as opened:
        yield opened


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.sampled_from(IMAGE_NAMES),
        st.dictionaries(st.sampled_from(CLASS_NAMES), st.sampled_from([1, -1])),
        min_size=1,
    ).filter(lambda tags: any(1 in states.values() for states in tags.values()))
)
def test_fit_reads_the_saved_tags_unchanged(tmp_path, tags):
    (tmp_path / "sub").mkdir(exist_ok=True)
    for name in IMAGE_NAMES:
        (tmp_path / name).touch()
    path = tmp_path / "tags.csv"
    path.write_text(format_tag_file(tags), "utf-8")
    assert read_tag_file(path) == tags
    assert convert_tag_table(read_tags(tmp_path, path, tag_separator=";")) == tags
    cells = [cell for _, row in read_rows(path, len) for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_segment_reads_the_saved_mask_and_box(project):
    labels = np.zeros(SIZE, np.uint8)
    labels[5:9, 100:150], labels[6, 120] = 1, 0
    annotation = Annotation(SIZE, BOX.boxes, encode_masks(labels, ["dog"]))
    project.update_annotations("segment", {"a.png": annotation})
    supports = read_supports([(project.images.get_path(0), project.get_support_path("a.png"))])
    (shot,) = supports.shots
    assert (supports.names, shot.box_labels) == (["cat", "dog"], {1})
    assert np.array_equal(shot.labels == 2, labels)


def test_the_box_file_lists_images_without_objects(project):
    project.update_annotations("detect", {"a.png": BOX, "d.png": Annotation(SIZE), "e.png": BOX})
    project.update_annotations("detect", {"e.png": None})
    images = read_annotations(project.boxes_path).images
    boxes = {image.file_name: [list(o.get_box(SIZE)) for o in image.objects] for image in images}
    assert boxes == {"a.png": [[20.5, 30, 70, 80]], "d.png": []}


def test_a_renamed_class_changes_in_every_file(project):
    project.update_tags({"b.png": {"cat": 1, "dog": -1}})
    for task in ("segment", "detect"):
        project.update_annotations(task, {"a.png": BOX})
    with pytest.raises(InputError, match="exists"):
        project.rename_class("cat", "DOG")
    with pytest.raises(InputError, match="in use"):
        project.remove_class("cat")
    project.rename_class("cat", "lynx")
    project.close()
    with closing(Project(project.root)) as reopened:
        assert reopened.read_classes() == ["lynx", "dog"]
        assert reopened.read_tags() == {"b.png": {"lynx": 1, "dog": -1}}
        for task in ("segment", "detect"):
            assert reopened.read_annotations(task) == {"a.png": BOX.rename_class("cat", "lynx")}


@pytest.mark.parametrize("name", [" ", "None", "no object", "background", "N/A", "__ignore__"])
def test_a_name_that_readers_would_drop_is_refused(project, name):
    with pytest.raises(InputError, match="another class name"):
        project.add_classes([name])


def test_external_edits_and_tags_of_missing_images_are_kept(project):
    project.update_tags({"a.png": {"cat": 1}})
    project.tags_path.write_text("\ufeffimage;tag;present\r\na.png;dog;1\r\ngone.png;cat;1\r\n")
    project.update_tags({"b.png": {"Dog": 1}})
    expected = {"a.png": {"dog": 1}, "b.png": {"dog": 1}, "gone.png": {"cat": 1}}
    assert read_tag_file(project.tags_path) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tags.csv", "image,cat\na.png,1\n"),
        ("tags.csv", "image,tag,present\na.png,cat,1,a remark\n"),
        ("boxes.json", '{"images": [], "categories": [], "annotations": []}'),
        ("project.json", "[]"),
    ],
)
def test_a_file_in_another_layout_is_not_overwritten(project, name, content):
    (project.root / name).write_text(content)
    with pytest.raises(InputError, match=name):
        project.update_annotations("detect", {"a.png": BOX})
        project.update_tags({"a.png": {"cat": 1}})
    assert (project.root / name).read_text() == content


def test_a_project_belongs_to_one_process_and_one_image_directory(project, image_directory):
    project.update_tags({"a.png": {"cat": 1}})
    with pytest.raises(InputError, match="another app"):
        Project(project.root)
    project.close()
    other = image_directory.with_name("other")
    other.mkdir()
    (other / "a.png").touch()
    with pytest.raises(InputError, match="contains the annotations of"):
        Project(project.root, other)
    moved = image_directory.rename(image_directory.with_name("moved"))
    with closing(Project(project.root, moved)) as reopened:
        assert reopened.read_tags() == {"a.png": {"cat": 1}}


def test_invalid_directories_create_nothing(image_directory, tmp_path):
    with pytest.raises(InputError, match=r"contains other files.*--project"):
        Project(image_directory, image_directory)
    with pytest.raises(InputError, match="no such file"):
        Project(tmp_path / "project", tmp_path / "typo")
    assert len(list(tmp_path.rglob("*"))) == 6
