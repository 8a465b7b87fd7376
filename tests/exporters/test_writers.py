import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from wsod_fss.annotations.readers.geometry import MaskPatch
from wsod_fss.exporters.coco_json import format_coco_json
from wsod_fss.exporters.counts_csv import format_counts_csv
from wsod_fss.exporters.labelme_json import format_labelme_json
from wsod_fss.exporters.labels import Box, ImageLabels, Region, encode_regions
from wsod_fss.exporters.polygons import iterate_region_polygons
from wsod_fss.exporters.rle import encode_patch
from wsod_fss.exporters.voc_xml import format_voc_xml
from wsod_fss.exporters.yolo_txt import format_yolo_labels

NAMES = ["no", 'café <&> "x"']
BOXES = ImageLabels(
    "x/a&b.jpg", 50, 100, [Box(1, 0.5, [0, 10, 40, 50]), Box(0, 0.25, [99.8, 3, 100, 3.2])], None
)


def encode_labels(label_map):
    regions = encode_regions(label_map, np.full(255, 0.5))
    return ImageLabels("a.jpg", *label_map.shape, None, regions)


def find_boundary_polygons(label_map):
    return [polygon for _, polygon in iterate_region_polygons(encode_labels(label_map), True)]


def rasterize_labelme(labels):
    image = Image.new("L", (labels.width, labels.height))
    for shape in json.loads(format_labelme_json(labels, list("01"), "a.jpg"))["shapes"]:
        points, value = list(map(tuple, shape["points"])), int(shape["label"]) + 1
        ImageDraw.Draw(image).polygon(points, fill=value, outline=value)
    return np.array(image)


def parse_voc_boxes(labels):
    root = ElementTree.fromstring(format_voc_xml(labels, NAMES))
    return [
        (element.findtext("name"), [int(corner.text) for corner in element.find("bndbox")])
        for element in root.iter("object")
    ]


@pytest.fixture
def ring_and_squares():
    label_map = np.zeros((50, 100), np.uint8)
    label_map[5:45, 5:45] = 1
    label_map[15:35, 15:35] = 0
    label_map[0:10, 60:70] = label_map[40:50, 90:100] = 2
    return label_map


def test_regions_round_trip_the_label_map(ring_and_squares):
    ring_and_squares[0, 0] = 255
    assert np.array_equal(encode_labels(ring_and_squares).decode_label_map(), ring_and_squares)


def test_boxes_in_each_format():
    assert format_yolo_labels(BOXES).splitlines()[0] == "1 0.200000 0.600000 0.400000 0.800000"
    assert parse_voc_boxes(BOXES) == [(NAMES[1], [1, 11, 40, 50]), ("no", [100, 4, 100, 4])]
    labelme = json.loads(format_labelme_json(BOXES, NAMES, "../a&b.jpg"))
    assert (labelme["imageHeight"], labelme["imageWidth"]) == (50, 100)
    first = labelme["shapes"][0]
    assert (first["label"], first["shape_type"]) == (NAMES[1], "rectangle")
    assert first["points"] == [[0, 10], [40, 50]]


def test_polygons_keep_holes_and_components(ring_and_squares):
    labels = encode_labels(ring_and_squares)
    assert np.array_equal(rasterize_labelme(labels), ring_and_squares)
    rasterized = np.zeros_like(ring_and_squares)
    for label, *values in map(str.split, format_yolo_labels(labels).splitlines()):
        points = np.array(values, float).reshape(-1, 2) * (100, 50)
        cv2.fillPoly(rasterized, [points.astype(np.int32)], int(label) + 1)
    assert np.array_equal(rasterized, ring_and_squares)
    boxes = sorted(box for _, box in parse_voc_boxes(labels))
    assert boxes == [[6, 6, 45, 45], [61, 1, 70, 10], [91, 41, 100, 50]]


@given(st.integers(15, 90), st.integers(15, 90), st.integers(0, 180))
def test_polygons_match_an_ellipse_with_a_hole(radius_x, radius_y, angle):
    mask = np.zeros((200, 200), np.uint8)
    cv2.ellipse(mask, (100, 100), (radius_x, radius_y), angle, 0, 360, 1, -1)
    mask[97:103, 95:105] = 0
    assert (rasterize_labelme(encode_labels(mask)) != mask).sum() < 0.01 * mask.sum()
    (polygon,) = find_boundary_polygons(mask)
    (rle,) = coco_mask.frPyObjects([polygon.ravel().tolist()], 200, 200)
    assert (coco_mask.decode(rle) != mask).sum() < 0.06 * mask.sum()


def test_boundary_polygons_follow_pixel_edges():
    mask = np.zeros((10, 20), np.uint8)
    mask[0, 0] = mask[4:, 12:] = 1
    corners = sorted(sorted(polygon.tolist()) for polygon in find_boundary_polygons(mask))
    assert corners == [[[0, 0], [0, 1], [1, 0], [1, 1]], [[12, 4], [12, 10], [20, 4], [20, 10]]]


def test_small_components_of_a_large_image_keep_their_shape():
    mask = np.zeros((100, 20_000), np.uint8)
    cv2.circle(mask, (50, 50), 8, 1, -1)
    assert (rasterize_labelme(encode_labels(mask)) != mask).sum() < 0.05 * mask.sum()


@given(arrays(bool, (5, 7)).filter(np.any))
def test_any_instance_is_one_entry_that_spans_its_box(pixels):
    counts = encode_patch(MaskPatch((slice(45, 50), slice(0, 7)), pixels), (50, 100))
    labels = ImageLabels("a.jpg", 50, 100, None, [], instances=[Region(0, 0.5, counts)])
    x, y, width, height = cv2.boundingRect(pixels.astype(np.uint8))
    assert parse_voc_boxes(labels) == [("no", [x + 1, y + 46, x + width, y + 45 + height])]
    (row,) = format_yolo_labels(labels).splitlines()
    coordinates = np.array(row.split()[1:], float)
    assert len(coordinates) >= 6 and coordinates.min() >= 0 and coordinates.max() <= 1
    assert len(json.loads(format_labelme_json(labels, NAMES, "a.jpg"))["shapes"]) == 1
    ((_, polygon),) = iterate_region_polygons(labels, along_edges=True)
    assert [*polygon.min(axis=0), *np.ptp(polygon, axis=0)] == [x, y + 45, width, height]


def test_counts_include_zeros_and_names_stay_text():
    empty = ImageLabels("=1+1.jpg", 50, 100, [], None)
    assert format_counts_csv(["@a", "b,c"], [BOXES, empty]).splitlines() == [
        "image,class,count",
        "x/a&b.jpg,'@a,1",
        'x/a&b.jpg,"b,c",1',
        "'=1+1.jpg,'@a,0",
        '\'=1+1.jpg,"b,c",0',
    ]
    assert format_counts_csv(NAMES, [BOXES]).startswith("\ufeffimage,")


def test_coco_file_without_images_is_complete():
    coco = json.loads("".join(format_coco_json(NAMES, list)))
    assert (coco["images"], coco["annotations"], len(coco["categories"])) == ([], [], 2)
