import csv
import html
import io
import os
import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from wsod_fss.annotations.tag_table import LabeledBox, TagTable
from wsod_fss.apis.fit_page import render_review_page
from wsod_fss.evaluation.fit_review import FitReview
from wsod_fss.evaluation.tables import format_markdown_table
from wsod_fss.evaluation.tag_review import split_validation_set
from wsod_fss.images.discovery import ImageFile
from wsod_fss.results import Detections

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def create_detections(box, score):
    arrays = np.array([box], np.float32), np.array([score]), np.array([0]), np.ones(1)
    return Detections(["cat"], (100, 100), *arrays, {"location": np.eye(4)[None]})


def create_review(
    class_name="cat", doubtful_name="e.jpg", notes=(), box=(0, 0, 20, 20), moved_box=None
):
    images = [ImageFile(Path(name), name) for name in ["a", "b", "c", "d", doubtful_name, "f"]]
    table = TagTable([class_name], images, np.array([[1], [1], [0], [0], [0], [-1]]), list(notes))
    tag_scores = np.array([[0.9], [0.8], [0.6], [0.1], [0.99], [0.99]])
    results = [create_detections(box, score) for score in (0.7, 0.455, 0.345, 0, 0, 0.4)]
    perturbed = dict.fromkeys([0, 1], create_detections(moved_box or box, 0.5))
    return FitReview(table, np.arange(6) < 4, tag_scores, results, perturbed)


@given(st.integers(0, 1000))
def test_rare_classes_boxes_and_duplicates_stay_in_the_training_set(seed):
    tags = np.zeros((60, 2), int)
    tags[:3, 0] = tags[3:33, 1] = 1
    hashes = ["duplicate" if index >= 40 else str(index) for index in range(60)]
    held_out = split_validation_set(tags, hashes, seed, np.arange(60) < 13)
    assert held_out.sum() == 6 and not held_out[:13].any() and not held_out[40:].any()


def test_threshold_accuracy_and_doubtful_tags():
    review = create_review()
    assert review.score_thresholds == [0.4]
    assert review.compute_class_rows() == [["cat", 2, "75%", "2 of 2", "1 of 2"]]
    assert review.doubtful_tags == [("e.jpg", "cat", "absent", 0.99)]


def test_names_stay_text_in_csv():
    review = create_review("@cat", os.fsdecode(b"=SUM(1),caf\xe9.jpg"))
    assert list(csv.reader(io.StringIO(review.encode_doubtful_csv().decode("utf-8-sig")))) == [
        ["photo", "class", "tagged", "model_score"],
        [r"'=SUM(1),caf\xe9.jpg", "'@cat", "absent", "0.990"],
    ]


def test_names_stay_text_in_markdown():
    review = create_review("<b>crab</b>", "*a*\n[b](c).jpg", ["# _d_.jpg"])
    page = MARKDOWN.render(review.format_markdown())
    assert page.count("<td>&lt;b&gt;crab&lt;/b&gt;</td>") == 3 + len(review.suggestions)
    assert r"<td>*a*\n[b](c).jpg</td>" in page and "<p>Note: # _d_.jpg</p>" in page


@given(st.lists(st.sampled_from([*"a_*`[]()<>|\\~!#", "&amp;", "a b", "__"]), min_size=1))
def test_any_cell_renders_literally(tokens):
    cell = "".join(tokens)
    page = MARKDOWN.render(format_markdown_table(["name"], [[cell]]))
    assert f"<td>{html.escape(cell)}</td>" in page


def test_boxes_that_cover_the_image_or_move_are_reported_despite_correct_tags():
    assert create_review().evidence[0].problems == ["too few validation images"]
    review = create_review(box=(0, 0, 95, 95), moved_box=(0, 0, 20, 20))
    assert review.evidence[0].problems[1:] == [
        "boxes move when the image is flipped",
        "boxes cover most of the image",
    ]
    assert "Localization evidence is poor for: cat." in review.format_markdown()


def test_annotated_validation_images_give_an_ap_and_are_not_suggested():
    review = create_review()
    assert review.evidence[0].ap is None and list(dict(review.suggestions)) == ["b", "f", "a"]
    review = create_review()
    for image, corner in zip(review.table.images, (0.0, 0.5), strict=False):
        review.table.boxes[image] = [LabeledBox("cat", (corner,) * 2 + (corner + 0.2,) * 2, False)]
    assert review.evidence[0].ap == 50 and review.suggestions == [("f", "cat")]


def test_the_page_shows_validation_images_and_keeps_names_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Image.new("RGB", (100, 100)).save(name, "PNG")
    page = render_review_page(create_review("<b>crab</b>", "<script>.jpg"))
    previews = re.findall(r'src="file://([^"]+)"', page)
    assert [Image.open(unquote(path)).size for path in previews] == [(200, 100)] * 2
    assert "data:image/jpeg" not in page and "a: best score 0.70" in page
    assert "<b>" not in page and "<script>" not in page and "&lt;b&gt;crab" in page
