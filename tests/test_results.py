import numpy as np
import pytest
from PIL import Image

from wsod_fss.errors import InputError
from wsod_fss.images.drawing import get_class_color
from wsod_fss.results import Detections, Segmentation

BLACK = np.zeros((60, 80, 3), np.uint8)
BLACK.flags.writeable = False


def create_segmentation(source=None):
    score_maps = np.zeros((2, 60, 80), np.float32)
    score_maps[1, 10:30, 10:30] = 1
    return Segmentation(["crab", "gull"], (60, 80), np.float32([0, 1]), score_maps, source=source)


def test_segmentation_plot_covers_the_mask():
    result = create_segmentation(BLACK)
    assert np.array_equal(result.plot().any(axis=2), result.mask == 2)
    assert tuple(result.plot()[10, 20]) == get_class_color(1)
    assert tuple(result.plot(BLACK + 9)[0, 0]) == (9, 9, 9)


def test_detections_are_saved_with_their_boxes(tmp_path):
    Image.fromarray(BLACK).save(tmp_path / "a.png")
    boxes, scores, labels = np.float32([[10, 30, 50, 55]]), np.float32([0.9]), np.array([0])
    result = Detections(
        ["crab"], (60, 80), boxes, scores, labels, scores, source=tmp_path / "a.png"
    )
    saved = np.array(Image.open(result.save(tmp_path / "plots/a.png")))
    assert tuple(saved[54, 49]) == get_class_color(0) and not saved[40, 30].any()
    assert np.array_equal(saved, result.plot())


def test_invalid_arguments_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no source image"):
        create_segmentation().plot()
    with pytest.raises(InputError, match="is 80 x 30 px, but the result is 80 x 60 px"):
        create_segmentation().plot(BLACK[:30])
    with pytest.raises(InputError, match="unsupported extension"):
        create_segmentation(BLACK).save(tmp_path / "a.json")
    Image.fromarray(BLACK).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="is the source image"):
        create_segmentation(tmp_path / "a.png").save(tmp_path / "a.png")
    assert not np.any(Image.open(tmp_path / "a.png"))


@pytest.mark.parametrize("size", [(5, 7), (64, 30), (333, 201)])
def test_the_mask_is_the_top_class_of_the_upsampled_scores(size):
    score_maps = np.random.default_rng(0).random((3, 12, 17), np.float32)
    result = Segmentation(["a", "b", "c"], size, np.ones(3), score_maps)
    expected = (result.scores.argmax(0) + 1) * (result.scores.max(0) > 0.5)
    assert np.array_equal(result.mask, expected)
