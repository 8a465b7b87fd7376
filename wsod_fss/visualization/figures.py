"""Grids of images, and a page to show them on."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.images.drawing import encode_jpeg, get_caption_font
from wsod_fss.report.pages import TEMPLATES

CELL_SIZE, GAP, TITLE_HEIGHT = 256, 6, 26


def create_image_grid(rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str]) -> np.ndarray:
    """Lay out RGB images of any size, each fitted to a cell, with a title over each column."""
    fitted = [
        [ImageOps.contain(Image.fromarray(rgb), (CELL_SIZE, CELL_SIZE)) for rgb in row]
        for row in rows
        if row
    ]
    heights = [max(image.height for image in row) + GAP for row in fitted]
    columns = max([1, len(titles), *map(len, fitted)])
    top = TITLE_HEIGHT if titles else GAP
    grid = Image.new("RGB", (GAP + columns * (CELL_SIZE + GAP), top + sum(heights)), "white")
    centers = [GAP + column * (CELL_SIZE + GAP) + CELL_SIZE // 2 for column in range(columns)]
    for center, title in zip(centers, titles, strict=False):
        ImageDraw.Draw(grid).text((center, top // 2), title, "black", get_caption_font(14), "mm")
    for row, height in zip(fitted, heights, strict=True):
        for center, image in zip(centers, row, strict=False):
            grid.paste(image, (center - image.width // 2, top))
        top += height
    return np.array(grid)


def write_figure_page(
    path: Path, title: str, sections: Sequence[tuple[str, str, np.ndarray | None]]
) -> None:
    """Write one self-contained page of (heading, plain text, RGB image) sections."""
    encoded = [
        (heading, text, None if rgb is None else b64encode(encode_jpeg(rgb, 92)).decode())
        for heading, text, rgb in sections
    ]
    page = TEMPLATES.get_template("figures.html").render(title=title, sections=encoded)
    write_atomically(Path(path), page)
