import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from wsod_fss.datasets import EpisodeDataset
from wsod_fss.images.decoding import read_image
from wsod_fss.images.drawing import draw_mask, get_class_color
from wsod_fss.models.segmentors.base import set_mask_prediction
from wsod_fss.visualization import ResultVisualizer
from wsod_fss.visualization.figures import CELL_SIZE, GAP
from wsod_fss.visualization.visualizer import draw_panels

BLACK = np.zeros((120, 160, 3), np.uint8)


@pytest.fixture
def detections():
    maps = torch.zeros(2, 12, 16)
    maps[1, 4:10, 2:6] = 1
    instances = InstanceData(
        bboxes=torch.tensor([[20.0, 40, 60, 100], [100, 40, 150, 100]]),
        scores=torch.tensor([0.8, 0.3]),
        labels=torch.tensor([1, 0]),
    )
    class_maps = {"location": maps, "segmentation": maps}
    return DetDataSample(pred_instances=instances, pred_class_maps=class_maps)


@pytest.mark.parametrize(("score_threshold", "has_weak_box"), [(None, False), (0.2, True)])
def test_each_stage_of_a_detector_has_a_panel(score_threshold, has_weak_box, detections):
    panels = draw_panels(detections, ["crab", "gull"], BLACK, score_threshold)
    assert list(panels) == ["activation map", "mask", "boxes"]
    assert panels["mask"][70, 40].any() and not panels["mask"][70, 120].any()
    assert tuple(panels["boxes"][99, 40]) == get_class_color(1)
    assert panels["boxes"][99, 120].any() == has_weak_box


def test_an_episode_shows_its_support_in_rgb(synthetic_root):
    source = {"type": "SyntheticMasks", "data_root": synthetic_root, "split": "val"}
    resize = {"type": "ResizeToMultiple", "size": 128, "keep_ratio": True}
    steps = [{"type": "LoadImageFromFile"}, resize, {"type": "PackEpisodeInputs"}]
    dataset = EpisodeDataset(source, steps, test_mode=True)
    sample, episode = dataset[0]["data_samples"], dataset.sample_episode(0)
    set_mask_prediction(sample, torch.zeros(1, 96, 128), torch.zeros(1))
    panels = draw_panels(sample)
    for title, img_id in [("support", episode.supports[0]), ("ground truth", episode.query)]:
        rgb = read_image(dataset.source.get_image_path(img_id))
        expected = draw_mask(rgb, dataset.source.load_mask(img_id, episode.label))
        assert np.array_equal(panels[title], expected)
    assert np.array_equal(panels["prediction"], rgb)


def test_the_visualizer_writes_a_file_or_passes_the_figure_on(detections, tmp_path, monkeypatch):
    visualizer, calls = ResultVisualizer(), []
    visualizer.dataset_meta = {"classes": ["crab", "gull"]}
    monkeypatch.setattr(visualizer, "add_image", lambda *arguments: calls.append(arguments))
    visualizer.add_datasample("a", BLACK, detections, out_file=tmp_path / "a.jpg")
    visualizer.add_datasample("b", BLACK, detections, step=7)
    ((name, figure, step),) = calls
    assert (name, step, figure.shape[1]) == ("b", 7, 3 * CELL_SIZE + 4 * GAP)
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - figure).mean() < 3
