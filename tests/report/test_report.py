"""The report, in a real browser with no network."""

import io

import numpy as np
import pytest
from PIL import Image

from wsod_fss.annotations.masks.supports import SupportSet, SupportShot
from wsod_fss.images.drawing import get_class_color
from wsod_fss.report.previews import create_preview
from wsod_fss.report.report import format_report_html, get_preview_paths
from wsod_fss.report.supports import create_support_preview
from wsod_fss.results import Detections, Instances, Segmentation

MARKUP = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'
NAMES = ["cat", MARKUP]
GRAY = np.full((300, 400, 3), 128, np.uint8)
LEFT, RIGHT = np.kron(np.eye(2, dtype=np.float32)[:, None], np.ones((8, 8), np.float32))


def create_detections(tag_scores, *objects):
    labels, scores = np.array(objects).reshape(-1, 2).T
    boxes = np.tile(np.float32([300, 150, 900, 600]), (len(objects), 1))
    maps = {"location": np.stack([LEFT, RIGHT]), "segmentation": np.stack([RIGHT, LEFT])}
    tags = np.array(tag_scores)
    return Detections(NAMES, (900, 1200), boxes, scores, labels.astype(int), tags, maps)


@pytest.fixture
def open_report(browser, tmp_path):
    page = browser.new_page(offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("requestfailed", lambda request: errors.append(request.url))

    def write_and_open(results, skipped=(), repeat_count=1, support=None):
        directory, entries = tmp_path / "original", []
        (directory / "report_files").mkdir(parents=True)
        for name, result in results.items():
            preview = create_preview(GRAY, result)
            for path, jpeg in zip(
                get_preview_paths(name), (preview.thumbnail, preview.heatmaps), strict=True
            ):
                (directory / path).write_bytes(jpeg)
            entries.append((name, preview.report_entry))
        text = "".join(format_report_html(NAMES, entries * repeat_count, skipped, support))
        (directory / "report.html").write_text(text, "utf-8")
        page.goto((directory.rename(tmp_path / "moved #1") / "report.html").as_uri())
        return page

    yield write_and_open
    assert errors == []
    page.close()


def get_image_names(page):
    return page.locator(".card .name").all_text_contents()


def get_class_counts(page):
    cells = page.locator("#classes span:not([class])").all_text_contents()
    return list(zip(cells[::2], cells[1::2], strict=True))


def sample_colors(locator):
    """Return the colors at the centers of an element's left and right halves."""
    image = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return np.array([image.getpixel((image.width * x // 4, image.height // 2)) for x in (1, 3)])


def test_order_counts_filters_and_stage_maps(open_report):
    page = open_report(
        {
            "a.jpg": create_detections([0.99, 0.01], (0, 0.9), (0, 0.3)),
            "b.jpg": create_detections([0.9, 0.55], (0, 0.8), (1, 0.4)),
            "c.jpg": create_detections([0.3, 0.0]),
        }
    )
    assert get_image_names(page) == ["b.jpg", "c.jpg", "a.jpg"]
    assert get_class_counts(page) == [("3", "4"), ("2", "3"), ("1", "1"), ("1", "")]
    box = page.locator(".box").first
    assert [box.get_attribute(key) for key in ("x", "y", "width")] == ["100", "50", "200"]
    page.locator("#classes button").nth(2).click()
    assert get_image_names(page) == ["b.jpg"] and page.locator(".box").count() == 1
    page.fill("#score", "0.5")
    assert get_image_names(page) == []
    assert get_class_counts(page) == [("3", "2"), ("2", "2"), ("0", "0"), ("1", "")]
    page.locator("#classes button").nth(1).click()
    page.select_option("#order", "score")
    assert get_image_names(page) == ["a.jpg", "b.jpg"]
    page.fill("#search", "B.J")
    assert get_image_names(page) == ["b.jpg"]

    page.click(".card")
    assert (
        page.locator("figcaption").all_text_contents() == ["location map", "segmentation map"] * 2
    )
    tiles = page.locator("figure > svg").all()
    assert [sample_colors(tile)[:, 0].argmax() for tile in tiles[:3]] == [
        0,
        1,
        1,
    ]  # The redder half.


def test_masks_are_drawn_and_names_are_escaped(open_report):
    result = Segmentation(NAMES, (300, 400), np.array([0.1, 0.9]), np.stack([LEFT * 0, RIGHT]))
    page = open_report({MARKUP: result}, skipped=[MARKUP])
    tinted = 0.62 * 128 + 0.38 * np.array(get_class_color(1))
    assert np.allclose(sample_colors(page.locator(".preview")), [[128] * 3, tinted], atol=3)
    page.click(".card")
    for selector in (".card .name", "#skipped li", "#detail-name", "#classes .truncated >> nth=2"):
        assert page.text_content(selector) == MARKUP
    assert page.locator("img").count() == 0 and page.title() == "wsod-fss report"


def test_instances_are_counted_and_filtered_one_by_one(open_report):
    boxes = np.float32([(0, 0, 600, 900), (600, 0, 1200, 900)])
    masks = [np.ones((900, 600), bool)] * 2
    instances = Instances((900, 1200), boxes, np.array([0.9, 0.6]), np.zeros(2, int), masks)
    maps = np.stack([LEFT + RIGHT, LEFT * 0])
    result = Segmentation(NAMES, (900, 1200), np.array([0.9, 0.1]), maps, instances=instances)
    page = open_report({"a.jpg": result})
    assert get_class_counts(page)[1] == ("1", "2") and "cat \u00d7 2" in page.text_content(".card")
    page.fill("#score", "0.7")
    assert get_class_counts(page)[1] == ("1", "1")
    tinted = (128 + np.array(get_class_color(0))) / 2
    assert np.allclose(sample_colors(page.locator(".preview")), [tinted, [128] * 3], atol=3)


def test_support_is_shown_with_its_mask_and_self_check(open_report):
    labels, small_labels = np.zeros((300, 400), np.uint8), np.zeros((900, 1200), np.uint8)
    labels[:, 200:], small_labels[880:, :20], small_labels[850:860, :20] = 2, 1, 255
    shots = [
        SupportShot(GRAY, labels),
        SupportShot(GRAY.repeat(3, 0).repeat(3, 1), small_labels, {1}),
    ]
    support = create_support_preview(SupportSet(NAMES, shots), {"cat": 0.57, MARKUP: 0.499})
    page = open_report({}, support=support)
    tinted = (128 + np.array(get_class_color(1))) / 2
    assert np.allclose(
        sample_colors(page.locator("#support img").first), [[128] * 3, tinted], atol=3
    )
    captions = [
        " ".join(x.split()) for x in page.locator("#support figcaption").all_text_contents()
    ]
    assert captions == [MARKUP, "cat (box) cropped; gray is ignored"]
    assert page.locator(".score").all_text_contents() == ["cat 0.57", f"{MARKUP} 0.49"]
    assert f'the masks of "{MARKUP}" are unreliable' in page.text_content(".warning")
    assert page.locator("img").count() == 2


def test_large_reports_are_paginated(open_report):
    page = open_report({"a.jpg": create_detections([0.9, 0.1], (0, 0.9))}, repeat_count=10_000)
    page.click("#next")
    assert page.text_content("#page-range") == "Images 49\u201396 of 10,000"
    assert get_class_counts(page)[1] == ("10,000", "10,000")
    assert page.locator("*").count() < 1000
