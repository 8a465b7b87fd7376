"""The CUDA path."""

import numpy as np
import pytest
import torch

from wsod_fss.apis import FewShotSegInferencer, WeakDetInferencer, evaluate, train
from wsod_fss.serialization.saved_model import SavedModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CONFIGS = {"brinet_demo.py": "mIoU", "wccn_demo.py": "mAP"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_training_learns(load_tiny_config, name, precision):
    config = load_tiny_config(name, device="cuda", precision=precision, max_iters=400)
    metrics = evaluate(config, train(config), refine=name.startswith("brinet"), tta=True)
    assert metrics[CONFIGS[name]] > 25


@pytest.mark.parametrize("name", CONFIGS)
def test_metrics_equal_those_of_the_cpu(load_tiny_config, name):
    model = train(load_tiny_config(name, device="cuda", max_iters=200))
    cpu, cuda = (
        evaluate(load_tiny_config(name, device=device, precision="fp32", limit=16), model)
        for device in ("cpu", "cuda")
    )
    assert cuda[CONFIGS[name]] == pytest.approx(cpu[CONFIGS[name]], abs=1)


@pytest.mark.parametrize("name", ["brinet_dinov2_pascal.py", "wccn_dinov2_voc.py"])
def test_dinov2_configs_train_on_cached_features(load_tiny_config, name):
    config = load_tiny_config(name, device="cuda", limit=16)
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    synthetic = load_tiny_config(name.split("_")[0] + "_demo.py").train_dataloader.dataset
    keys = ("source",) if "source" in synthetic else ("type", "year", "split")
    config.train_dataloader.dataset.update({key: synthetic[key] for key in keys})
    if "num_classes" in config.model:
        config.model.num_classes = None
    saved = SavedModel.open(train(config))
    assert saved.metadata["trained_on"]["iterations"] == 6
    assert all(weight.isfinite().all() for weight in saved.weights.values())


def test_inferencers_equal_those_of_the_cpu(synthetic_root):
    paths = sorted((synthetic_root / "VOC2012/JPEGImages").glob("val_*.jpg"))[:3]

    def predict(device):
        options = {"device": device, "precision": "fp32"}
        segmentor = FewShotSegInferencer(**options)
        segmentor.set_support([(paths[0], (20, 20, 80, 80))])
        tag_scores = [result.tag_scores for result in WeakDetInferencer(**options)(paths)]
        return np.array(tag_scores), np.array([result.presence for result in segmentor(paths)])

    for cuda, cpu in zip(predict("cuda"), predict("cpu"), strict=True):
        assert cuda == pytest.approx(cpu, abs=0.02)
