import io

import numpy as np
import pytest
from PIL import Image

from wsod_fss.report.plots import plot_precision_recall


def test_precision_recall_curves_wrap_after_five_columns():
    curve = np.array([1, 0.5, 0.67]), np.array([0.5, 0.5, 1])
    png = plot_precision_recall({f"${index}^$": curve for index in range(6)})
    assert Image.open(io.BytesIO(png)).size == pytest.approx((1710, 660), abs=1)
