import io

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from wsod_fss.exporters.yolo_dataset import convert_image, format_yolo_metadata, is_linkable


@given(st.lists(st.text("aé :#-\"'\\\n\t\x00\x9f\ufeff"), min_size=1))
@example(["no", "1e3", "null", "crab\x7f", "a: b #c", "\x85\u2028", "蟹🦀", "long name " * 20])
def test_class_names_stay_text(names):
    files = format_yolo_metadata(names, {})
    assert yaml.safe_load(files["data.yaml"])["names"] == names
    assert len(files["classes.txt"].splitlines()) == len(names)


@pytest.mark.parametrize(("image_count", "validation_count"), [(2, 1), (10, 2), (100, 20)])
def test_splits_are_disjoint_stratified_and_independent_of_order(image_count, validation_count):
    paths = [f"images/{index}.jpg" for index in range(image_count)]
    has_objects = {path: path in paths[:2] for path in paths}
    files = format_yolo_metadata(["a"], has_objects)
    train, val = files["train.txt"].split(), files["val.txt"].split()
    assert len(val) == validation_count
    assert sum(has_objects[line.removeprefix("./")] for line in val) == 1
    assert sorted(train + val) == sorted(f"./{path}" for path in paths)
    assert format_yolo_metadata(["a"], dict(reversed(has_objects.items()))) == files


def test_jpeg_with_trailing_data_is_not_linked(tmp_path):
    path = tmp_path / "a.jpg"
    Image.new("RGB", (32, 16)).save(path)
    assert is_linkable(path)
    path.write_bytes(path.read_bytes() + b"embedded video")
    assert not is_linkable(path)
    suffix, content = convert_image(path)
    assert (suffix, content[-2:]) == (".jpg", b"\xff\xd9")


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_image_is_converted_as_the_model_reads_it(tmp_path, name):
    cv2.imwrite(str(tmp_path / name), np.full((16, 16, 3), (0, 0, 4095), np.uint16))
    assert not is_linkable(tmp_path / name)
    suffix, content = convert_image(tmp_path / name)
    assert (suffix, Image.open(io.BytesIO(content)).getpixel((0, 0))) == (".png", (255, 0, 0))
