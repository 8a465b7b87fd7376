"""`LevelProjector`, and the smoothing of class maps by its finest level."""

import torch
from torch.testing import assert_close

from wsod_fss.models import LevelProjector, PaddedFeatures


def test_each_level_is_centered_and_keeps_its_strongest_components():
    scales, projector = torch.tensor([0.1, 3, 0.1, 2]), LevelProjector([9, 4, 4], (2, 99))
    levels = [torch.randn(1, 4, side, side) * scales[:, None, None] + 5 for side in (40, 20)]
    projector.fit([level[0].flatten(1).T for level in levels])
    finest, joined = projector([torch.zeros(1, 9, 80, 80), *levels])
    assert projector.out_channels == [2, 6] and joined.shape == (1, 6, 40, 40)
    assert_close(joined[:, :2], finest)
    assert_close(finest.mean((0, 2, 3)), torch.zeros(2), atol=1e-4, rtol=0)
    assert_close(finest.square().mean(), torch.tensor(1.0), atol=1e-3, rtol=0)
    strongest = torch.stack([finest[0, -1].flatten(), levels[0][0, 1].flatten()])
    assert strongest.corrcoef()[0, 1].abs() > 0.99


def test_calibration_is_saved_and_runs_once(build_model, create_batch):
    model, restored = build_model("ProjectedWCCN"), build_model("ProjectedWCCN")

    def load_batch(index):
        return model.data_preprocessor(create_batch(model, [(48, 64)], start=index))

    model.calibrate(load_batch, 4)
    restored.load_state_dict(model.state_dict())
    restored.calibrate(lambda index: load_batch(index + 9), 4)
    means = torch.cat([restored.extract_feat(**load_batch(i)).levels[0] for i in range(4)])
    assert means.mean((0, 2, 3)).abs().max() < 0.2 < means.std()
    assert_close(restored.state_dict(), model.state_dict())


def test_smoothing_follows_the_chosen_level(build_model):
    """The finest level separates the left from the right, and the last the top from the bottom."""
    columns = torch.eye(2).repeat_interleave(2, dim=1)[:, None].expand(2, 4, 4)
    features = PaddedFeatures.from_levels([[columns], [columns.mT]])
    maps = torch.zeros(1, 1, 4, 4)
    maps[0, 0, 0, 0] = 8
    for level, expected in [(0, columns[0]), (-1, columns[0].T)]:
        model = build_model("ProjectedWCCN", smoothing_level=level, smoothing_temperature=0.01)
        assert_close(model._create_smoother(features)(maps)[0, 0], expected)
