"""The two configs for a user's own data, with a small backbone."""

import json
import shutil

import pytest

from wsod_fss.annotations.coco import open_coco
from wsod_fss.annotations.voc import read_objects
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES


@pytest.fixture
def write_config(project_root, tmp_path):
    def write(name, out_indices):
        backbone = {"architecture": "test_vit", "out_indices": out_indices}
        model = {"backbone": backbone, "pretrained": None, "cache_features": False}
        path = tmp_path / name
        path.write_text(f"_base_ = {str(project_root / 'configs' / name)!r}\nmodel = {model}\n")
        return path

    return write


def list_resize_options(step_key, *modes):
    prefixes = [f"{mode}_dataloader.dataset.{step_key}" for mode in modes]
    return [f"{prefix}.{value}" for prefix in prefixes for value in ("size=64", "size_divisor=16")]


def test_tagged_images_determine_num_classes(run_tool, write_config, synthetic_root, tmp_path):
    voc, tags = synthetic_root / "VOC2012", {}
    for split, count in [("train", 24), ("val", 2)]:
        (tmp_path / split / "day1").mkdir(parents=True)
        rows = {}
        for image in sorted(voc.glob(f"JPEGImages/{split}_*"))[:count]:
            shutil.copy(image, tmp_path / split / "day1")
            rows[f"day1/{image.name}"] = read_objects(voc / f"Annotations/{image.stem}.xml").names
        lines = [f"{name},{';'.join(names)}\n" for name, names in rows.items()]
        (tmp_path / f"{split}.csv").write_text("image,tags\n" + "".join(lines))
        tags[split] = sorted({name for names in rows.values() for name in names})
    assert len(tags["val"]) < len(tags["train"])

    config, model = write_config("wccn_dinov2_custom.py", (0, 1)), tmp_path / "run/model"
    flags = ["--data-root", tmp_path, "--work-dir", tmp_path / "run", "--cfg-options"]
    options = list_resize_options("pipeline.1", "train", "val", "test")
    run_tool("train", config, "--max-iters", 3, *flags, *options)
    metadata = json.loads((model / "model.json").read_text())
    assert metadata["classes"] == tags["train"]
    assert metadata["model"]["num_classes"] == len(tags["train"])
    (scalars,) = tmp_path.glob("run/*/vis_data/scalars.json")
    expected = json.loads(scalars.read_text().splitlines()[-1])["classification_mAP"]
    run_tool("test", config, model, *flags, *options[4:])
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["classification_mAP"] == pytest.approx(expected) and "mAP" not in metrics

    output = ["--out", tmp_path / "boxes.json", "--limit", 1]
    run_tool("export_pseudo_boxes", config, model, *output, *flags, *options[4:])
    assert open_coco(tmp_path / "boxes.json").imgs[1]["file_name"] == "day1/train_0000.jpg"


def test_images_with_masks_train_a_segmentor(run_tool, write_config, synthetic_root, tmp_path):
    for split in ("train", "val"):
        for source, target in [("JPEGImages", "images"), ("SegmentationClass", "masks")]:
            (tmp_path / split / target).mkdir(parents=True)
            for path in sorted(synthetic_root.glob(f"VOC2012/{source}/{split}_*"))[:12]:
                shutil.copy(path, tmp_path / split / target)
    (tmp_path / "classes.txt").write_text("\n".join(SYNTHETIC_CLASSES))

    config = write_config("brinet_dinov2_custom.py", (0, 1, 2, 3))
    flags = ["--data-root", tmp_path, "--work-dir", tmp_path / "run", "--limit", 2]
    flags += ["--batch-size", 2, "--cfg-options", "model.zoom.size=64"]
    options = list_resize_options("pipeline.2", "train")
    options += list_resize_options("support_pipeline.2", "train", "val", "test")
    options += list_resize_options("pipeline.1", "val", "test")
    run_tool("train", config, "--max-iters", 2, *flags, *options)
    (scalars,) = tmp_path.glob("run/*/vis_data/scalars.json")
    expected = json.loads(scalars.read_text().splitlines()[-1])["FB-IoU"]
    options = [option for option in options if option.startswith("test_")]
    run_tool("test", config, tmp_path / "run/model", *flags, *options)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["FB-IoU"] == pytest.approx(expected, abs=0.01)
    assert set(metrics["per_class"]) <= set(SYNTHETIC_CLASSES) and "images, 12" in metrics["data"]
