"""Generated inputs with the names that the docs use, and configs shrunk to a few tiny steps."""

import json
import shutil

import numpy as np
import pytest
import timm
from mmengine.config import Config
from PIL import Image
from safetensors.torch import save_file

from wsod_fss.annotations.voc import VOC_CLASSES
from wsod_fss.apis import load_config, train
from wsod_fss.datasets.pipelines import has_type
from wsod_fss.datasets.synthetic import SYNTHETIC_CLASSES, write_synthetic_dataset
from wsod_fss.serialization.configs import iterate_dicts
from wsod_fss.serialization.model_directory import BUNDLED_MODELS

INPUT_SIZE = 64
TAG_TABLE = "image,tags\nIMG_0001.jpg,fox;hen\nIMG_0002.jpg,hen\nIMG_0003.jpg,\n"
OBJECT_BOXES = {"fox": (40, 30, 150, 160), "hen": (170, 180, 260, 310)}


def write_image(path, names=tuple(OBJECT_BOXES), mask_path=None):
    """Write a 320 x 320 image with a rectangle for each class in `names`."""
    labels = np.zeros((320, 320), np.uint8)
    for label, (name, (x1, y1, x2, y2)) in enumerate(OBJECT_BOXES.items(), 1):
        labels[y1:y2, x1:x2] = label * (name in names)
    colors = np.array([(90, 90, 90), (220, 80, 20), (240, 240, 200)], np.uint8)
    for target, pixels in [(path, colors[labels]), (mask_path, labels)]:
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(target)


def write_coco_file(path, file_names):
    annotations = [
        {
            "id": 2 * image_id + label,
            "image_id": image_id,
            "category_id": label,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
        }
        for image_id in range(len(file_names))
        for label, (x1, y1, x2, y2) in enumerate(OBJECT_BOXES.values(), 1)
    ]
    images = [
        {"id": i, "file_name": name, "width": 320, "height": 320}
        for i, name in enumerate(file_names)
    ]
    categories = [{"id": i, "name": name} for i, name in enumerate(OBJECT_BOXES, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))


def write_user_files(root):
    names = [f"IMG_000{number}.jpg" for number in (1, 2, 3)]
    for directory in ("images", "new_images", "data/animals/train", "data/animals/val"):
        for name, tags in zip(names, [("fox", "hen"), ("hen",), ()], strict=True):
            write_image(root / directory / name, tags)
    for table in ("tags.csv", "data/animals/train.csv", "data/animals/val.csv"):
        (root / table).write_text(TAG_TABLE)
    write_coco_file(root / "data/animals/val.json", names[:1])
    write_image(root / "dog.jpg", ["fox"], root / "dog.png")
    write_image(root / "cat.jpg")
    write_image(root / "park.jpg")
    write_coco_file(root / "instances.json", ["dog.jpg"])
    for split in (root / "data/parts/train", root / "data/parts/val"):
        for stem in "ab":
            write_image(split / f"images/{stem}.jpg", mask_path=split / f"masks/{stem}.png")
        write_coco_file(split / "instances.json", ["a.jpg", "b.jpg"])
    (root / "data/parts/classes.txt").write_text("\n".join(OBJECT_BOXES))


def write_voc_devkit(devkit):
    write_synthetic_dataset(devkit, train=16, val=16)
    root = devkit / "VOC2012"
    for path in root.glob("Annotations/*.xml"):
        text = path.read_text()
        for synthetic_name, voc_name in zip(SYNTHETIC_CLASSES, VOC_CLASSES, strict=False):
            text = text.replace(synthetic_name, voc_name)
        path.write_text(text)
    for split in ("train", "val", "trainval", "test"):
        prefix = "train" if "train" in split else "val"
        ids = [f"{prefix}_{number:04d}" for number in range(4)]
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(ids))
    (devkit / "VOC2007").symlink_to("VOC2012")


def shrink_config(config, weights_path):
    """Keep the components, but use a tiny ViT, tiny inputs and 3 iterations of 2 samples."""
    levels = len(config.model.backbone.get("out_indices", [0]))
    config.model.backbone = {
        "type": "ViTBackbone",
        "architecture": "test_vit",
        "out_indices": tuple(range(levels)),
    }
    config.model.pretrained = str(weights_path)
    for node in iterate_dicts([config[key] for key in config]):
        if has_type(node, "ResizeToMultiple"):
            node.update(size=INPUT_SIZE, size_divisor=16)
        if has_type(node, "QueryZoom") or has_type(node, "SelectiveSearch"):
            node.update(size=INPUT_SIZE)
        if has_type(node, "EpisodeDataset"):
            node.update(limit=4, min_area=1)
    config.train_cfg.max_iters, config.train_dataloader.batch_size = 3, 2
    return config


@pytest.fixture(scope="module")
def tiny_configs(tmp_path_factory):
    """Shrink every config of a pretrained wsod_fss model, whichever tool reads it."""
    weights_path = tmp_path_factory.mktemp("backbone") / "model.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), weights_path)
    read_config = Config.fromfile

    def read_tiny_config(path, **options):
        config = read_config(path, format_python_code=False, **options)
        return shrink_config(config, weights_path) if config.model.get("pretrained") else config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "fromfile", staticmethod(read_tiny_config))
        yield read_config


@pytest.fixture(scope="module")
def example_root(project_root, tiny_configs, tmp_path_factory):
    """A directory like a user's clone, in which tiny models replace the bundled ones."""
    root, runs = tmp_path_factory.mktemp("examples"), tmp_path_factory.mktemp("runs")
    write_user_files(root)
    write_voc_devkit(root / "data/VOCdevkit")
    for name in ("configs", "projects", "tools"):
        (root / name).symlink_to(project_root / name)
    with pytest.MonkeyPatch.context() as patch:
        for name, config_name, flags in [
            ("detector", "wccn_dinov2_sam_voc.py", {"options": {"custom_hooks": []}}),
            ("segmenter", "brinet_dinov2_adapted_pascal.py", {"fold": 1}),
        ]:
            flags |= {"data_root": root / "data/VOCdevkit", "work_dir": runs / name}
            model = train(load_config(config_name, **flags))
            shutil.copytree(model, root / "wsod_fss/weights" / name)
            patch.setitem(BUNDLED_MODELS, name, model)
        yield root
