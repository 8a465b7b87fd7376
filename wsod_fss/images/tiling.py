"""Splitting a large image into overlapping tiles, and joining their results."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import ceil, inf
from typing import Literal, NamedTuple

import cv2
import numpy as np

from wsod_fss.errors import InputError

TileSize = int | Literal["auto", "off"]
MIN_TILE_SIZE = 32
MAX_TILES = 20_000


class Tile(NamedTuple):
    """A tile's xyxy box, in whole pixels."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The tile's rows and columns."""
        return slice(self.y1, self.y2), slice(self.x1, self.x2)


def parse_tile_size(value: object) -> TileSize:
    """Validate a `tile_size` option: "auto", "off", or a tile's side in pixels."""
    text = str(value).strip().lower()
    if text in ("auto", "off"):
        return "auto" if text == "auto" else "off"
    if not text.isdecimal() or int(text) < MIN_TILE_SIZE:
        raise InputError(
            f'The tile size is "{value}". Give auto, off, or at least {MIN_TILE_SIZE} pixels.'
        )
    return int(text)


def plan_tiles(size: tuple[int, int], side: int, overlap: int) -> list[Tile]:
    """Cover an (H, W) image, row by row, with evenly spaced tiles of one shape.

    A tile is `side` px square unless the image is smaller, and shares at least `overlap` px with
    its neighbors.
    """
    counts = [1 + max(0, ceil((length - side) / (side - overlap))) for length in size]
    if counts[0] * counts[1] > MAX_TILES:
        raise InputError(
            f"{size[1]} x {size[0]} px needs {counts[0] * counts[1]:,} tiles of {side} px; the "
            f"limit is {MAX_TILES:,}. Give a larger --tile-size."
        )
    height, width = (min(side, length) for length in size)
    rows = np.linspace(0, size[0] - height, counts[0]).round().astype(int).tolist()
    columns = np.linspace(0, size[1] - width, counts[1]).round().astype(int).tolist()
    return [Tile(x, y, x + width, y + height) for y, x in product(rows, columns)]


def blend_tiles(
    tiles: Sequence[Tile], maps: Iterable[np.ndarray], max_cells: float = inf
) -> np.ndarray:
    """Join each tile's (C, h, w) map into one of the whole image.

    In an overlap, a tile's weight falls linearly toward its edge, so no seam shows. The result
    keeps the maps' resolution, unless a channel would then have more than about `max_cells`.
    """
    tile_size = np.array([tiles[0].y2 - tiles[0].y1, tiles[0].x2 - tiles[0].x1])
    tile_cells = max_cells * tile_size.prod() / (tiles[-1].y2 * tiles[-1].x2)
    for index, (tile, tile_map) in enumerate(zip(tiles, maps, strict=True)):
        shape = np.array(tile_map.shape[1:])
        if shape.prod() > tile_cells:
            shape = np.ceil(shape * np.sqrt(tile_cells / shape.prod())).astype(int)
            tile_map = np.stack(
                [
                    cv2.resize(x, shape[::-1].tolist(), interpolation=cv2.INTER_AREA)
                    for x in tile_map
                ]
            )
        scale = shape / tile_size
        if index == 0:
            full_shape = np.rint(scale * (tiles[-1].y1, tiles[-1].x1)).astype(int) + shape
            sums = np.zeros((len(tile_map), *full_shape), np.float32)
            totals = np.zeros(full_shape, np.float32)
            ramps = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 1 for n in shape)
            weights = np.outer(*ramps).astype(np.float32)
        y, x = np.rint(scale * (tile.y1, tile.x1)).astype(int)
        region = slice(y, y + shape[0]), slice(x, x + shape[1])
        sums[:, *region] += tile_map * weights
        totals[region] += weights
    return np.divide(sums, totals, out=sums)
