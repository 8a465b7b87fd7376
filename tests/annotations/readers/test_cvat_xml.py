from itertools import groupby

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

SIZE = (48, 64)
TEMPLATE = """<annotations><meta><job><labels>
<label><name>gull</name><attributes><attribute><name>age</name></attribute></attributes></label>
<label><name>crab</name></label><label><name>claw</name><parent>crab</parent></label>
</labels></job></meta><image name="site/a.jpg" width="64" height="48">{}</image></annotations>"""


def read_object(write_file, element):
    return read_annotations(write_file("a.xml", TEMPLATE.format(element))).images[0].objects[0]


def test_tags_and_names_are_readable_with_invalid_coordinates(write_file):
    content = TEMPLATE.format('<tag label="gull"/><box label="crab" xtl="text"/>')
    annotations = read_annotations(write_file("a.xml", content))
    [image] = annotations.images
    assert (annotations.classes, image.file_name) == (["gull", "crab"], "site/a.jpg")
    assert (image.size, image.tags, image.objects[0].name) == (SIZE, ["gull"], "crab")
    with pytest.raises(InputError, match=r"a\.xml, line 4: .*missing field 'ytl'"):
        image.objects[0].get_box(SIZE)


@pytest.mark.parametrize(
    ("element", "box", "area"),
    [
        ('box xtl="8" ytl="10" xbr="32" ybr="30"', (8, 10, 32, 30), 480),
        ('box xtl="8" ytl="10" xbr="32" ybr="30" rotation="90"', (10, 8, 30, 32), 480),
        ('polygon points="8,10;32,10;32,30;8,30"', (8, 10, 32, 30), 480),
        ('ellipse cx="30" cy="24" rx="20" ry="10"', (10, 14, 50, 34), 628),
        ('ellipse cx="30" cy="24" rx="20" ry="10" rotation="90"', (20, 4, 40, 44), 628),
    ],
)
def test_shapes(write_file, element, box, area):
    instance = read_object(write_file, f'<{element} label="crab"/>')
    assert instance.get_box(SIZE) == pytest.approx(box)
    assert instance.rasterize_mask(SIZE).sum() == pytest.approx(area, rel=0.01)


def test_rotation_is_clockwise(write_file):
    element = '<box label="crab" xtl="10" ytl="22" xbr="50" ybr="26" rotation="45"/>'
    mask = read_object(write_file, element).rasterize_mask(SIZE)
    assert mask[34, 40] and not mask[14, 40]


def test_a_skeleton_is_the_box_of_its_visible_keypoints(write_file):
    keypoints = [("8,10", 0), ("32,30", 0), ("0,0", 1)]
    points = "".join(f'<points label="claw" points="{xy}" outside="{o}"/>' for xy, o in keypoints)
    instance = read_object(write_file, f'<skeleton label="crab">{points}</skeleton>')
    assert instance.get_box(SIZE) == (8, 10, 32, 30)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(arrays(np.bool_, (3, 5)), st.integers(-6, 66), st.integers(-6, 50))
def test_masks_are_row_major_and_clipped(write_file, pixels, left, top):
    values = pixels.ravel().tolist()
    counts = [0] * values[0] + [len(list(run)) for _, run in groupby(values)]
    fields = f'rle="{str(counts)[1:-1]}" left="{left}" top="{top}" width="5" height="3"'
    padded = np.zeros((68, 84), bool)
    padded[top + 10 :, left + 10 :][:3, :5] = pixels
    mask = read_object(write_file, f'<mask label="crab" {fields}/>').rasterize_mask(SIZE)
    assert np.array_equal(mask, padded[10:-10, 10:-10])


def test_video_tracks_are_rejected(write_file):
    with pytest.raises(InputError, match="CVAT for images"):
        read_annotations(write_file("a.xml", '<annotations><track label="crab"/></annotations>'))


def test_a_cuboid_is_the_box_of_both_faces(write_file):
    fields = " ".join(
        f'x{corner}{face}="{x + 4 * face}" y{corner}{face}="{y - 2 * face}"'
        for face in (1, 2)
        for corner, x, y in [("tl", 4, 14), ("bl", 4, 32), ("tr", 24, 14), ("br", 24, 32)]
    )
    instance = read_object(write_file, f'<cuboid label="crab" {fields}/>')
    assert instance.get_box(SIZE) == (8, 10, 32, 30)
