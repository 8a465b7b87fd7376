import numpy as np

from wsod_fss.visualization.figures import CELL_SIZE, GAP, create_image_grid, write_figure_page

BLACK = np.zeros((60, 80, 3), np.uint8)


def test_grid_accepts_ragged_rows():
    grid = create_image_grid([[BLACK, BLACK[:20]], [BLACK[:, :30]]], ["image", "größe"])
    assert grid.shape[1] == 2 * CELL_SIZE + 3 * GAP
    assert tuple(grid[-20, GAP + CELL_SIZE // 2]) == (0, 0, 0)
    assert tuple(grid[-20, -CELL_SIZE // 2]) == (255, 255, 255)


def test_figure_page_is_self_contained_and_escaped(tmp_path):
    write_figure_page(tmp_path / "page.html", "<b>", [("é", "1 < 2", BLACK), ("b", "", None)])
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<h1>&lt;b&gt;</h1>" in page and "<h2>é</h2>" in page and "1 &lt; 2" in page
    assert page.count("<img") == page.count('src="data:image/jpeg;base64,') == 1
