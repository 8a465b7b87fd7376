import numpy as np

from wsod_fss.images.drawing import draw_boxes, draw_heatmap, draw_mask, get_class_color

BLACK = np.zeros((60, 80, 3), np.uint8)
BLACK.flags.writeable = False


def test_heatmap_ranges_from_blue_to_red():
    overlay = draw_heatmap(BLACK, np.array([[0.1, 0.9]]))
    assert (overlay[30, 0].argmax(), overlay[30, -1].argmax()) == (2, 0)


def test_masks_fill_classes_but_not_background_or_ignore_index():
    labels = np.zeros((60, 80), np.uint8)
    labels[10:30, 10:30], labels[40:] = 3, 255
    overlay = draw_mask(BLACK, labels)
    assert np.array_equal(overlay.any(axis=2), labels == 3)
    assert tuple(overlay[10, 20]) == get_class_color(2)
    assert tuple(overlay[20, 20]) == tuple(value // 2 for value in get_class_color(2))


def test_boxes_render_non_ascii_captions():
    def draw_caption(caption):
        return draw_boxes(BLACK, np.array([[10, 30, 50, 55]]), [caption], [1])

    assert tuple(draw_caption("")[54, 49]) == get_class_color(1)
    assert not draw_caption("")[:30].any() and not draw_caption("")[40, 30].any()
    assert draw_caption("猫")[:30].any()
    assert not np.array_equal(draw_caption("жук"), draw_caption("кот"))
