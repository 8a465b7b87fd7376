import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from wsod_fss.annotations.readers.geometry import MaskPatch
from wsod_fss.exporters.rle import decode_patch, encode_patch


@given(
    arrays(bool, array_shapes(min_dims=2, max_dims=2)),
    st.tuples(*[st.sampled_from([0, 1, 700])] * 4),
)
@example(np.ones((3, 2), bool), (0, 0, 0, 0))
@example(np.zeros((3, 2), bool), (0, 1, 1, 0))
@example(np.array([[False, True], [False, False], [True, False]]), (0, 0, 1, 1))
def test_patches_round_trip_and_equal_pycocotools(pixels, margins):
    top, bottom, left, right = margins
    mask = np.pad(pixels, [(top, bottom), (left, right)])
    slices = slice(top, top + pixels.shape[0]), slice(left, left + pixels.shape[1])
    counts = encode_patch(MaskPatch(slices, pixels), mask.shape)
    assert counts == coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    patch = decode_patch(counts, mask.shape)
    assert np.array_equal(mask[patch.slices], patch.pixels) and patch.pixels.sum() == mask.sum()
    if mask.any():
        assert patch.pixels[[0, -1]].any(axis=1).all() and patch.pixels.T[[0, -1]].any(axis=1).all()


def test_memory_does_not_depend_on_the_image_size():
    patch, size = MaskPatch(np.s_[9000:9010, 14000:14020], np.ones((10, 20), bool)), (10000, 15000)
    tracemalloc.start()
    try:
        assert decode_patch(encode_patch(patch, size), size).slices == patch.slices
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("counts", ["", "23", "23P", "2M7", "é"])
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(ValueError, match="the RLE counts"):
        decode_patch(counts, (2, 3))
