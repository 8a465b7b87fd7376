from types import SimpleNamespace

import numpy as np
import pytest

from wsod_fss.apis.inferencers.segmentation_tiles import TilingRule
from wsod_fss.models import SupportViews

DOG, DISTANT_BIRD = (200, 500, 0.0), (40, 500, 0.0)
AIRPLANE, CELL = (46, 1000, 1.0), (100, 300, 1.0)


@pytest.mark.parametrize(
    ("support", "size", "found_side", "expected"),
    [
        (DOG, (4000, 6000), 50, None),
        (DOG, (4000, 6000), 0, None),
        (DOG, (300, 8000), 0, 600),
        (DISTANT_BIRD, (480, 640), 0, None),
        (DISTANT_BIRD, (4000, 6000), 0, 640),
        (DISTANT_BIRD, (4000, 6000), 50, None),
        (AIRPLANE, (600, 800), 0, None),
        (AIRPLANE, (2800, 3600), 50, 640),
        (CELL, (5000, 5000), 3, 600),
        (CELL, (5000, 5000), 50, None),
    ],
)
def test_the_support_decides_the_tile_size(support, size, found_side, expected):
    object_size, support_size, shift = support
    adaptation = SimpleNamespace(
        object_size=object_size, support_size=support_size, recentering=SimpleNamespace(shift=shift)
    )
    score_map = np.zeros((100, 100))
    score_map[:found_side, :found_side] = 1
    assert TilingRule().select_tile_size(SupportViews(), adaptation, size, score_map) == expected
