"""The zoom pass, and the statistics of the similarity segmentor."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from wsod_fss.datasets.pipelines import build_pipeline
from wsod_fss.models import FewShotSegmentor, MaskPrediction, QueryZoom
from wsod_fss.models.decode_heads.similarity.calibration import (
    compute_neighbor_differences,
    compute_whitening,
)
from wsod_fss.models.decode_heads.similarity.correlation import solve_conjugate_gradients
from wsod_fss.models.segmentors.structures import SupportClass, resolve_class_overlaps


class BrightnessSegmentor(FewShotSegmentor):
    """Segments bright pixels on a coarse grid, and records each input's bright fraction."""

    def __init__(self, presence=1.0):
        super().__init__(
            backbone={"type": "SmallCNN", "channels": 2},
            data_preprocessor={"mean": [127.0] * 3, "std": [16.0] * 3},
            zoom={"type": "QueryZoom", "weight": 1},
        )
        self.presence, self.bright_fractions = torch.tensor([presence]), []

    def decode_query(self, query, support):
        self.bright_fractions.append((query.images > 0).float().mean())
        logits = F.adaptive_avg_pool2d(query.images[:, :1], 24)
        return MaskPrediction(logits, presence=self.presence)

    def segment_right_half(self, image, flip):
        """Return the predicted and the expected mask."""
        steps = [
            {"type": "RandomChoiceCrop", "crop_boxes": [(0.5, 0, 1, 1)]},
            {"type": "ResizeToMultiple", "size": 240, "source_size": 240},
            {"type": "RandomFlip", "prob": float(flip)},
            {"type": "PackEpisodeInputs"},
        ]
        packed = build_pipeline(steps)({"img": image})
        images = self.data_preprocessor.stack_images([packed["inputs"]["query"]])
        ((scores, _),) = self.segment(
            self.extract_feat(images), [packed["data_samples"]], [[SupportClass([], None)]]
        )
        return F.interpolate(scores[None], 240, mode="bilinear")[0, 0] > 0.5, images[0, 0] > 0


@given(st.integers(0, 200), st.integers(0, 200), st.integers(22, 40), st.booleans())
def test_zoom_refines_a_small_object_at_its_position(x, y, side, flip):
    image, model = np.zeros((240, 480, 3), np.uint8), BrightnessSegmentor()
    image[y : y + side, 240 + x : 240 + x + side] = 255
    mask, expected = model.segment_right_half(image, flip)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.75
    assert model.bright_fractions[1] > 5 * model.bright_fractions[0]


@pytest.mark.parametrize(("side", "presence"), [(200, 5.0), (30, -5.0)])
def test_a_large_or_absent_object_gets_no_second_pass(side, presence):
    image, model = np.zeros((240, 480, 3), np.uint8), BrightnessSegmentor(presence)
    image[:side, -side:] = 255
    model.segment_right_half(image, flip=False)
    assert len(model.bright_fractions) == 1


def test_the_source_size_covers_the_smallest_crop():
    logits = torch.full((1, 1, 24, 24), -5.0)
    logits[..., 12, 12] = 5
    zoom = QueryZoom(size=100)
    x1, _, x2, _ = zoom.select_crop(MaskPrediction(logits)) / zoom.grid_size
    assert (x2 - x1) * zoom.get_source_size(500) == pytest.approx(100)


def test_a_contested_pixel_goes_to_the_most_similar_class():
    logits, similarities = torch.tensor([[5.0, 5, -5], [5, 5, 5]]), [[0.9, 0.1, 0.9], [0.5] * 3]
    predictions = [
        MaskPrediction(row[None, None, None], similarity=torch.tensor([[[similarity]]]))
        for row, similarity in zip(logits, similarities, strict=True)
    ]
    masks = resolve_class_overlaps(predictions)[:, 0] > 0.5
    assert masks.tolist() == [[True, False, False], [False, True, True]]


def test_whitening_shrinks_the_direction_in_which_a_class_varies():
    axes = torch.linalg.qr(torch.randn(8, 8)).Q
    differences = torch.randn(500, 8) * torch.tensor([10.0] + [1] * 7) @ axes
    lengths = (axes @ compute_whitening([differences], shrinkage=0.4)).norm(dim=1)
    assert 3 * lengths[0] < lengths[1:].min()


def test_regions_are_matched_in_other_images_only():
    first, similar, dissimilar = (
        torch.tensor(unit).expand(4, 3) for unit in ([1.0, 0, 0], [0.8, 0.6, 0], [0, 0, 1.0])
    )
    differences = compute_neighbor_differences([first, similar, dissimilar], min_similarity=0.5)
    assert torch.equal(differences, torch.cat([first - similar, similar - first]))


def test_conjugate_gradients_solve_the_system():
    root, targets = torch.randn(8, 8), torch.randn(3, 8)
    system = root @ root.T + torch.eye(8)
    solution = solve_conjugate_gradients(lambda rows: rows @ system, targets)
    assert_close(solution @ system, targets, atol=1e-3, rtol=1e-3)
