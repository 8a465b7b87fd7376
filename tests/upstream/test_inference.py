"""mmdet's inference APIs give the detections of `WeakDetInferencer`."""

import cv2
import numpy as np
import pytest
from mmdet.apis import DetInferencer, inference_detector, init_detector
from safetensors.torch import save_file

from wsod_fss.apis import WeakDetInferencer, load_config, train
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES
from wsod_fss.models import SmallCNN


@pytest.fixture(scope="module", params=["wccn_demo.py", "wsddn_voc_short.py"])
def run(request, synthetic_root, tmp_path_factory):
    """The config, checkpoint, image and detections of a model on a frozen pretrained backbone."""
    directory = tmp_path_factory.mktemp("run")
    save_file(SmallCNN().state_dict(), directory / "backbone.safetensors")
    flags = {"data_root": synthetic_root, "work_dir": directory, "limit": 2, "max_iters": 3}
    config = load_config(request.param, precision="fp32", device="cpu", **flags)
    config.model.update(pretrained=str(directory / "backbone.safetensors"), freeze_backbone=True)
    config.model.backbone, config.model.num_classes = {"type": "SmallCNN"}, 12
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    for dataset in (config.train_dataloader.dataset, config.test_dataloader.dataset):
        dataset.update(type="wsod_fss.SyntheticTagDataset", year=2012, split="train")
        dataset.pipeline[-2]["size"] = 96
    inferencer = WeakDetInferencer(train(config), device="cpu", precision="fp32", score_thr=0)
    image = str(synthetic_root / "VOC2012/JPEGImages/val_0001.jpg")
    return str(directory / request.param), str(directory / "iter_3.pth"), image, inferencer(image)


def assert_same_detections(boxes, scores, labels, expected):
    assert len(expected.scores) >= 3
    np.testing.assert_allclose(scores[:3], expected.scores[:3], rtol=1e-3)
    np.testing.assert_allclose(boxes[:3], expected.boxes[:3], atol=0.05)
    np.testing.assert_array_equal(labels[:3], expected.labels[:3])


def test_inference_detector_takes_paths_and_arrays(run):
    config, checkpoint, image, expected = run
    model = init_detector(config, checkpoint, device="cpu")
    assert tuple(model.dataset_meta["classes"]) == SYNTHETIC_CLASSES
    for source in (image, cv2.imread(image)):
        instances = inference_detector(model, source).pred_instances.numpy()
        assert_same_detections(instances.bboxes, instances.scores, instances.labels, expected)


@pytest.mark.parametrize(
    ("keywords", "names_config"), [({}, True), ({"scope": "wsod_fss"}, True), ({}, False)]
)
def test_det_inferencer_restores_the_frozen_backbone(run, tmp_path, keywords, names_config):
    config, checkpoint, image, expected = run
    inferencer = DetInferencer(config if names_config else None, checkpoint, "cpu", **keywords)
    results = inferencer([image, cv2.imread(image)], batch_size=2, out_dir=str(tmp_path))
    assert len(results["predictions"]) == len(list(tmp_path.glob("vis/*.jpg"))) == 2
    for result in results["predictions"]:
        assert_same_detections(result["bboxes"], result["scores"], result["labels"], expected)
