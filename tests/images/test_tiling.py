import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsod_fss.errors import InputError
from wsod_fss.images.tiling import blend_tiles, parse_tile_size, plan_tiles

SIZES = st.tuples(st.integers(16, 400), st.integers(16, 400))


@given(SIZES, st.integers(32, 300))
def test_tiles_of_one_shape_cover_the_image_and_overlap(size, side):
    tiles, counts = plan_tiles(size, side, side // 8), np.zeros(size, int)
    for tile in tiles:
        assert counts[tile.slices].shape == (min(side, size[0]), min(side, size[1]))
        counts[tile.slices] += 1
    assert counts.min() == 1
    for starts in ({tile.x1 for tile in tiles}, {tile.y1 for tile in tiles}):
        assert np.diff(sorted(starts)).max(initial=0) <= side - side // 8


@given(SIZES, st.integers(32, 300))
def test_blending_the_tiles_of_a_map_restores_it(size, side):
    expected = np.random.default_rng(0).random((2, *size), np.float32)
    tiles = plan_tiles(size, side, side // 8)
    blended = blend_tiles(tiles, (expected[:, *tile.slices] for tile in tiles))
    assert np.allclose(blended, expected, atol=1e-5)


def test_blending_lowers_the_resolution_to_max_cells():
    ramp = np.tile(np.linspace(0, 1, 900, dtype=np.float32), (2, 600, 1))
    tiles = plan_tiles((600, 900), 200, 25)
    blended = blend_tiles(tiles, (ramp[:, *tile.slices] for tile in tiles), max_cells=150 * 225)
    assert blended.shape == (2, 150, 225)
    assert np.allclose(blended, np.linspace(0, 1, 225), atol=0.005)


def test_tiles_that_disagree_leave_no_seam():
    tiles = plan_tiles((100, 160), 100, 20)
    row = blend_tiles(tiles, [np.zeros((1, 50, 50)), np.ones((1, 50, 50))])[0, 25]
    assert (len(row), row[0], row[-1]) == (80, 0, 1)
    assert np.abs(np.diff(row)).max() < 0.06


def test_tile_sizes_are_validated():
    assert list(map(parse_tile_size, [" Auto", "OFF", "512", 64])) == ["auto", "off", 512, 64]
    for value in (0, -64, "1.5", True, "big"):
        with pytest.raises(InputError, match="auto, off, or at least 32"):
            parse_tile_size(value)
    with pytest.raises(InputError, match="larger --tile-size"):
        plan_tiles((12_000, 12_000), 32, 4)
