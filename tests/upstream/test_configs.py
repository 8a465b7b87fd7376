"""Each kind of packaged config, shrunk, trains in upstream's tool and is tested in ours."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from wsod_fss.analysis.pseudo_boxes import export_pseudo_boxes
from wsod_fss.annotations.voc import VOC_CLASSES
from wsod_fss.apis import evaluate, load_config, train
from wsod_fss.cli.main import main
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES
from wsod_fss.models.backbones.pretrained import read_weights
from wsod_fss.serialization.configs import iterate_dicts
from wsod_fss.serialization.saved_model import SavedModel

# Every other config differs from one of these only in a value, or in a combination of parts.
CONFIG_NAMES = [
    *("brinet_pascal.py", "brinet_fss1000.py", "canet_pascal_short.py", "pgnet_pascal_short.py"),
    *("brinet_dinov2_sam_pascal.py", "brinet_dinov2_voc_to_coco.py"),
    "brinet_dinov2_adapted_pascal.py",
    *("wccn_3stage_voc.py", "wsddn_voc.py", "oicr_voc_short.py"),
    *("wccn_dinov2_sam_voc.py", "wccn_dinov2_coco.py"),
    "projects/lse_pooling/wccn_lse_voc_short.py",
]
SMALL_VALUES = {"num_workers": 0, "min_area": 1, "channels": 32}


def write_coco_and_fss1000(root, voc):
    images, annotations = [], []
    for img_id, path in enumerate(sorted(voc.glob("JPEGImages/train_*"))):
        images.append({"id": img_id, "file_name": path.name, "height": 96, "width": 128})
        labels = np.array(Image.open(voc / f"SegmentationClass/{path.stem}.png"))
        for label in np.unique(labels[labels > 0]).tolist():
            mask = rle.encode(np.asfortranarray(labels == label))
            annotation = {"id": len(annotations) + 1, "image_id": img_id, "category_id": label}
            annotation |= {"bbox": rle.toBbox(mask).tolist(), "area": 4096, "iscrowd": 0}
            annotations.append(
                annotation | {"segmentation": mask | {"counts": mask["counts"].decode()}}
            )
            (directory := root / f"fss1000/class{label}").mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory)
            Image.fromarray(labels == label).save(directory / f"{path.stem}.png")
    categories = [{"id": k, "name": f"class{k}"} for k in range(1, 81)]
    content = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    for directory in ("coco/annotations", "fss1000/splits"):
        (root / directory).mkdir(parents=True)
    for split in ("train", "val"):
        (root / f"coco/annotations/instances_{split}2017.json").write_text(content)
        shutil.copytree(voc / "JPEGImages", root / f"coco/{split}2017")
    (root / "fss1000/splits/trn.txt").write_text("class1\nclass2\n")
    (root / "fss1000/splits/test.txt").write_text("class3\n")


@pytest.fixture(scope="module")
def data_directory(synthetic_root, tmp_path_factory):
    """The generated images as `data/VOCdevkit`, `data/coco` and `data/fss1000`."""
    root = tmp_path_factory.mktemp("data")
    voc = shutil.copytree(synthetic_root / "VOC2012", root / "VOCdevkit/VOC2012")
    for path in (voc / "Annotations").iterdir():
        text = path.read_text()
        for name, voc_name in zip(SYNTHETIC_CLASSES, VOC_CLASSES, strict=False):
            text = text.replace(f">{name}<", f">{voc_name}<")
        path.write_text(text)
    for split, source in [("trainval", "train"), ("test", "val")]:
        shutil.copy(voc / f"ImageSets/Main/{source}.txt", voc / f"ImageSets/Main/{split}.txt")
    shutil.copytree(voc, voc.with_name("VOC2007"))
    write_coco_and_fss1000(root, voc)
    return root


def load_shrunk_config(name, data_directory, work_dir):
    config = load_config(name, work_dir=work_dir, limit=2, max_iters=3, batch_size=2)
    backbone = config.model.backbone
    if backbone.type == "ViTBackbone":
        out_indices = list(range(len(backbone.out_indices)))
        backbone = {"type": "ViTBackbone", "architecture": "test_vit", "out_indices": out_indices}
    else:
        backbone = {"type": "SmallCNN"}
    config.model.backbone, config.model.pretrained = backbone, None
    for node in iterate_dicts(config._cfg_dict):
        kind = str(node.get("type")).rpartition(".")[2]
        changes = {
            "ResizeToMultiple": {"size": 64, "size_divisor": 16},
            "RandomCrop": {"crop_size": 48},
            "QueryZoom": {"size": 64},
            "LevelProjector": {"channels": (16, 16)},
            "SelectiveSearch": {"size": 64, "mode": "single"},
            "RoIFeatureExtractor": {"hidden_channels": 16, "vgg_weights": None},
            "LocationHead": {"hidden_channels": 16} if "hidden_channels" in node else {},
            "SegmentationHead": {"hidden_channels": 16},
            "SAMMaskRefiner": {"size": 128},
            "SAMPseudoLabelRefiner": {"size": 128},
            "OnlineRefinement": {"steps": 1},
        }
        node.update({key: value for key, value in SMALL_VALUES.items() if key in node})
        node.update(changes.get(kind, {}))
        if "data_root" in node:
            node["data_root"] = node["data_root"].replace("data", str(data_directory), 1)
    return config


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_a_packaged_config_trains_validates_and_is_tested(
    run_upstream_tool, data_directory, project_root, monkeypatch, capsys, tmp_path, name
):
    monkeypatch.chdir(project_root)
    monkeypatch.syspath_prepend(project_root)
    config = load_shrunk_config(name, data_directory, tmp_path)
    config.dump(path := tmp_path / "shrunk.py")
    package, key = ("mmdet", "mAP") if "num_classes" in config.model else ("mmseg", "FB-IoU")
    run_upstream_tool(package, "train", path)
    (scalars,) = tmp_path.glob("*/vis_data/scalars.json")
    (validation,) = [row for row in map(json.loads, scalars.open()) if key in row]
    assert ("LogSumExpHead" in (tmp_path / "model/model.json").read_text()) == ("lse" in name)

    # The test split has the validation split's images.
    command = ["test", str(path), str(tmp_path / "iter_3.pth"), "--precision", "fp32"]
    assert main(command) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics[key] == pytest.approx(validation[key], abs=0.1)
    assert f"| {next(iter(metrics['per_class']))}" in capsys.readouterr().out
    expected_keys = {"mAP_50"} if "coco" in name else {"CorLoc"}
    if package == "mmseg":
        expected_keys = {"empty_when_absent"} if "dinov2" in name else {"mIoU"}
    assert expected_keys <= metrics.keys()


@pytest.mark.parametrize("name", ["brinet_pascal.py", "brinet_dinov2_pascal.py", "wsddn_voc.py"])
def test_a_packaged_config_takes_the_test_flags(data_directory, tmp_path, name):
    load_shrunk_config(name, data_directory, tmp_path).dump(path := tmp_path / "shrunk.py")
    is_few_shot = name.startswith("brinet")
    no_validation = [f"val_{key}=None" for key in ("dataloader", "cfg", "evaluator")]
    flags = ["--max-iters", "1", *["--fold", "1"] * is_few_shot, "--cfg-options", *no_validation]
    assert main(["train", str(path), *flags]) == 0
    flags = ["--tta", "--limit", "1", "--show-dir", str(tmp_path / "figures")]
    flags += ["--refine", "--shots", "2"] * is_few_shot
    assert main(["test", str(path), str(tmp_path / "model"), *flags]) == 0
    description = json.loads((tmp_path / "metrics.json").read_text())["data"]
    assert description.endswith("fold 1, 2-shot" if is_few_shot else "test, 1 images")
    assert len(list(tmp_path.glob("figures/*.jpg"))) == 1


def test_faster_rcnn_trains_on_pseudo_boxes(data_directory, tmp_path):
    config = load_shrunk_config("wsddn_voc_short.py", data_directory, tmp_path / "weak")
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    export_pseudo_boxes(config, train(config), tmp_path / "boxes.json", 1.0)

    weights = "timm/resnet18.a1_in1k"
    options = {
        "model.backbone": {"depth": 18, "init_cfg": {"checkpoint": f"hf://{weights}"}},
        "model.neck": {"in_channels": [64, 128, 256, 512], "out_channels": 8},
        "model.rpn_head": {"in_channels": 8, "feat_channels": 8},
        "model.roi_head.bbox_roi_extractor.out_channels": 8,
        "model.roi_head.bbox_head": {"in_channels": 8, "fc_out_channels": 8},
        "model.train_cfg.rcnn.sampler.num": 16,
        "model.test_cfg.rpn.max_per_img": 20,
        "train_dataloader.dataset.ann_file": str(tmp_path / "boxes.json"),
        "train_dataloader.dataset.filter_cfg": None,
        "train_dataloader.dataset.pipeline.2.scale": (96, 64),
    }
    flags = {"data_root": data_directory / "VOCdevkit", "work_dir": tmp_path, "max_iters": 2}
    config = load_config("faster_rcnn_pseudo_voc.py", options=options, **flags)
    config.train_dataloader.num_workers = 0
    for loader in (config.val_dataloader, config.test_dataloader):
        loader.num_workers, loader.dataset.indices = 0, 2
        loader.dataset.pipeline[1]["scale"] = (96, 64)
    saved = SavedModel.open(train(config))
    assert saved.metadata["model"]["type"] == "FasterRCNN"
    assert saved.weights["backbone.conv1.weight"].equal(read_weights(weights)["conv1.weight"])
    (scalars,) = tmp_path.glob("*/vis_data/scalars.json")
    validation = json.loads(scalars.read_text().splitlines()[-1])
    metrics = evaluate(config, saved.path, show_dir=tmp_path / "figures")
    assert metrics["pascal_voc/mAP"] == validation["pascal_voc/mAP"]
    assert len(list(tmp_path.glob("figures/*.jpg"))) == 2
