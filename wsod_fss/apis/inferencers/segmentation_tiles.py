"""Deciding whether a query is segmented in tiles, and of which size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wsod_fss.models.adaptation.views import measure_object_size


@dataclass
class TilingRule:
    """Compares a query's size with that of a class's support object.

    Attributes:
        small_ratio: an object under this share of its support image's long side is small.
        min_domain_shift: beyond it, a support is taken to share its pixel scale with the queries.
        min_familiar_tile_size: the smallest tile, in pixels, without such a shift.
        support_ratio: with one, a tile is at most this many support images wide.
        strip_ratio: an image of a larger aspect ratio is always tiled.
        closeup_ratio: a mask of this many support object sizes, unless it is small, shows that the
            query is a close-up, which tiles would cut apart.
    """

    small_ratio: float = 0.1
    min_domain_shift: float = 0.2
    min_familiar_tile_size: int = 504
    support_ratio: float = 2.0
    strip_ratio: float = 3.0
    closeup_ratio: float = 3.0

    def select_tile_size(
        self, views: Any, adaptation: Any, size: tuple[int, int], score_map: np.ndarray
    ) -> int | None:
        """Return the tiles' side in pixels, or None to keep `score_map`, the whole image's result.

        `views` is the adapter's `SupportViews`, and `size` the query's (H, W).
        """
        side = views.compute_tile_size(adaptation.object_size)
        is_small = adaptation.object_size < self.small_ratio * adaptation.support_size
        is_shifted = adaptation.recentering.shift > self.min_domain_shift
        if is_shifted:
            side = min(side, self.support_ratio * adaptation.support_size)
        else:
            side = max(side, self.min_familiar_tile_size)
        if max(size) > self.strip_ratio * min(size):
            side = min(side, 2 * min(size))
        elif not (is_small or is_shifted):
            return None
        elif not (is_small and is_shifted) and (mask := score_map > 0.5).any():
            found = measure_object_size([mask.view(np.uint8)]) * np.sqrt(np.prod(size) / mask.size)
            if found > max(
                self.closeup_ratio * adaptation.object_size, self.small_ratio * max(size)
            ):
                return None
        side = max(int(side), views.min_tile_size)
        return side if max(size) > views.tile_tolerance * side else None
