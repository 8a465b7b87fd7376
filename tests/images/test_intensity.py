import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from wsod_fss.images.intensity import compute_display_range, scale_to_uint8


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (np.uint16, 0, 4095, (0, 4095)),
        (np.uint16, 100, 3000, (0, 4095)),
        (np.uint16, 7710, 64250, (0, 65535)),
        (np.uint16, 29000, 31000, (29000, 31000)),
        (np.uint16, 0, 20, (0, 20)),
        (np.uint16, 1000, 1000, (0, 1023)),
        (np.int16, -1000, 3000, (-1000, 3000)),
        (np.int16, -32768, 32767, (-32768, 32767)),
        (np.float32, 0.25, 0.75, (0, 1)),
        (np.float32, 0, 0.03125, (0, 0.03125)),
        (np.float32, 12.25, 31.75, (12.25, 31.75)),
    ],
)
def test_display_range(dtype, low, high, expected):
    assert compute_display_range(np.linspace(low, high, 5000).astype(dtype)) == expected


@pytest.mark.parametrize("side", [64, 1100])
def test_hot_pixel_does_not_darken_the_image(side):
    array = np.linspace(0, 4095, side * side).reshape(side, side).astype(np.uint16)
    expected = np.rint(array / 4095 * 255)
    array[3, 3], expected[3, 3] = 65535, 255
    assert np.array_equal(scale_to_uint8(array), expected)


def test_small_object_on_a_constant_background_keeps_its_color():
    array = np.zeros((100, 100, 3), np.uint16)
    array[0, 0] = np.array([220, 60, 30]) * 257
    assert scale_to_uint8(array)[0, 0].tolist() == [220, 60, 30]


def test_invalid_values_are_black_and_do_not_affect_the_range():
    array = np.array([[np.nan, np.inf, -9999, 10.5, 12.5, 20.5]], np.float32)
    assert scale_to_uint8(array, nodata=-9999).tolist() == [[0, 0, 0, 0, 51, 255]]


@pytest.mark.filterwarnings("error")
@given(arrays(st.sampled_from(["u2", "i1", "i2", "u4", "i8", "f2", "f4"]), (4, 8)))
def test_scaling_is_monotonic(array):
    is_finite = np.isfinite(array)
    scaled = scale_to_uint8(array)[is_finite][np.argsort(array[is_finite])]
    assert (np.diff(scaled.astype(int)) >= 0).all()
