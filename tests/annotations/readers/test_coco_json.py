import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wsod_fss.annotations.readers import read_annotations
from wsod_fss.errors import InputError

SIZE = (48, 64)
POLYGON = [8, 10, 32, 10, 32, 30, 8, 30]
RLE = {"size": [48, 64], "counts": [394, *[20, 28] * 23, 20, 1554]}
JSON_VALUES = st.recursive(
    st.none() | st.integers(-5, 70) | st.floats() | st.text("1a", max_size=2),
    lambda values: (
        st.lists(values, max_size=8) | st.dictionaries(st.sampled_from(["size", "counts"]), values)
    ),
    max_leaves=12,
)


def create_dataset(*annotations):
    return {
        "images": [
            {"id": 1, "file_name": "a", "height": 48, "width": 64},
            {"id": 2, "file_name": "b.jpg"},
        ],
        "categories": [{"id": 7, "name": "gull"}, {"id": 3, "name": " crab"}],
        "annotations": [{"id": 0, "image_id": 1, "category_id": 3} | a for a in annotations],
    }


def test_images_classes_tags_and_repeated_annotation_ids(write_file):
    dataset = create_dataset(
        {"bbox": [8, 10, 24, 20]},
        {"segmentation": RLE, "iscrowd": 1},
        {"segmentation": RLE, "iscrowd": 1, "attributes": {"occluded": False}},
        {"image_id": 2, "category_id": 7},
    )
    annotations = read_annotations(write_file("a.json", dataset))
    first, second = annotations.images
    assert (annotations.format_name, annotations.classes) == ("COCO", ["gull", "crab"])
    assert (first.file_name, first.size, second.size) == ("a", SIZE, None)
    assert [instance.is_crowd for instance in first.objects] == [False, True, False]
    assert (second.objects, second.tags) == ([], ["gull"])


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [8, 10, 24, 20], "segmentation": [[]]},
        {"bbox": ["8", "10", "24", "20"], "segmentation": [[8, 10, 32, 30]]},
        {"segmentation": [POLYGON], "bbox": [0, 0, 0, 0]},
        {"segmentation": POLYGON},
        {"segmentation": np.reshape(POLYGON, (4, 2)).tolist()},
        {"segmentation": np.reshape(POLYGON, (1, 4, 2)).tolist()},
        {"segmentation": RLE},
        {"keypoints": [8, 10, 2, 0, 0, 0, 32, 30, 1]},
    ],
)
def test_geometry_encodings_are_equivalent(write_file, fields):
    [instance] = read_annotations(write_file("a.json", create_dataset(fields))).images[0].objects
    mask = instance.rasterize_mask(SIZE)
    assert instance.get_box(SIZE) == (8, 10, 32, 30)
    assert mask.sum() == mask[10:30, 8:32].sum() == 480


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox": [8, 10, -24, 20]}, "bbox"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "5 coordinates"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "not a number from"),
        ({"segmentation": {"size": [48, 64], "counts": [5]}}, "sum to 5"),
        ({"segmentation": {"size": [48, 64], "counts": "5PPP1"}}, "RLE"),
        ({"segmentation": RLE | {"size": [64, 48]}}, "RLE size"),
    ],
)
def test_invalid_geometry_fails_only_when_parsed(write_file, fields, message):
    [instance] = read_annotations(write_file("a.json", create_dataset(fields))).images[0].objects
    assert instance.name == "crab"
    with pytest.raises(InputError, match=rf'a\.json, entry 1 of "annotations".*{message}'):
        instance.rasterize_mask(SIZE)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(st.sampled_from(["bbox", "segmentation", "keypoints"]), JSON_VALUES)
def test_arbitrary_geometry_gives_a_mask_or_an_input_error(write_file, field, value):
    path = write_file("a.json", create_dataset({"bbox": [1, 1, 2, 2], field: value}))
    for instance in read_annotations(path).images[0].objects:
        try:
            assert instance.rasterize_mask(SIZE).shape == SIZE
        except InputError as error:
            assert str(error).startswith(instance.location)


def test_polygons_take_less_memory_than_python_floats(write_file):
    polygon = np.linspace(0, 40, 1000).round(2).tolist()
    path = write_file("a.json", create_dataset(*[{"segmentation": [polygon]}] * 50))
    tracemalloc.start()
    annotations = read_annotations(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(annotations.images[0].objects) == 50 and peak_bytes < 24 * 50_000
