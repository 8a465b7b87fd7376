import base64
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

SIZE = (48, 64)


def read_object(write_file, **shape):
    path = write_file("a.json", {"shapes": [{"label": "crab"} | shape]})
    return read_annotations(path).images[0].objects[0]


def test_flags_are_tags_and_reserved_labels_are_not_classes(write_file, tmp_path):
    shapes = [{"label": label, "points": None} for label in ("rock", "__ignore__", "_background_")]
    flags = {"__ignore__": False, "crab": True, "gull": False}
    write_file("site/a.json", {"flags": flags, "shapes": shapes, "imagePath": "..\\old.jpg"})
    write_file("b.json", {"flags": {"__ignore__": True}, "shapes": []})
    annotations = read_annotations(tmp_path)
    [image] = annotations.images
    assert annotations.classes == ["crab", "gull", "rock"]
    assert (image.tags, image.absent_tags) == (["crab"], ["gull"])
    assert [instance.name for instance in image.objects] == ["rock"]
    assert image.name_candidates == ["site/a", "../old.jpg"]


def test_flags_must_be_boolean(write_file):
    with pytest.raises(InputError, match="true or false"):
        read_annotations(write_file("a.json", {"flags": {"crab": "no"}, "shapes": []}))


def test_rectangle_circle_and_mask(write_file):
    rectangle = read_object(write_file, shape_type="rectangle", points=[[32, 30], [8, 10]])
    assert rectangle.get_box(SIZE) == (8, 10, 32, 30)
    circle = read_object(write_file, shape_type="circle", points=[[30, 24], [36, 32]])
    assert circle.get_box(SIZE) == (20, 14, 40, 34)
    assert circle.rasterize_mask(SIZE).sum() == pytest.approx(np.pi * 10.5**2, rel=0.02)
    png = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    bitmap = read_object(write_file, shape_type="mask", points=[[5, 7], [7, 9]], mask=encoded)
    assert np.argwhere(bitmap.rasterize_mask(SIZE)).tolist() == [[7, 5], [8, 6], [9, 7]]


def test_shape_type_ignores_case_and_must_be_known(write_file):
    points = [[8, 10], [32, 30]]
    assert (
        read_object(write_file, shape_type="Rectangle ", points=points).parse_shape(SIZE).has_area
    )
    with pytest.raises(InputError, match='unknown shape_type "box"'):
        read_object(write_file, shape_type="box", points=points).parse_shape(SIZE)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(-20, 90), st.integers(-20, 90)), min_size=3, max_size=7))
def test_polygons_match_drawing_on_the_full_image(write_file, points):
    expected = Image.new("1", SIZE[::-1])
    ImageDraw.Draw(expected).polygon(points, fill=1)
    mask = read_object(write_file, points=points).rasterize_mask(SIZE)
    assert (mask != np.array(expected)).sum() <= 2  # Translation changes float32 rounding.
