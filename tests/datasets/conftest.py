import json

import numpy as np
import pytest
from PIL import Image

from wsod_fss.datasets import EpisodeDataset

EPISODE_PIPELINE = [
    {"type": "LoadImageFromFile"},
    {"type": "ResizeToMultiple", "size": 32},
    {"type": "RandomFlip", "prob": 0.5},
    {"type": "PackEpisodeInputs"},
]


@pytest.fixture(scope="session")
def build_episodes():
    """Build an `EpisodeDataset` on a source config, or on a generated VOCdevkit directory."""

    def build(source, split="train", pipeline=EPISODE_PIPELINE, **options):
        if not isinstance(source, dict):
            source = {"type": "SyntheticMasks", "data_root": source, "split": split}
        return EpisodeDataset(source, pipeline, **options)

    return build


@pytest.fixture(scope="session")
def save_image():
    """Save an array, or a black 32 x 24 px image, and create its directory."""

    def save(path, pixels=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((24, 32, 3), np.uint8) if pixels is None else pixels).save(path)
        return path

    return save


@pytest.fixture(scope="session")
def coco_root(tmp_path_factory, save_image):
    """8 classes with the ids 10 to 80. Class 2 is in all 24 images; each other is in 3.

    Class 2 has the box (0, 0, 8, 8), and the others (10, 4, 30, 20). Image 0 has a crowd.
    """
    root, annotations = tmp_path_factory.mktemp("data") / "coco", []

    def add_object(image_id, label, x1, y1, x2, y2, is_crowd=0):
        annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 10 * label}
        annotation |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        polygon = [x1, y1, x2, y1, x2, y2, x1, y2]
        annotations.append(annotation | {"segmentation": [polygon], "iscrowd": is_crowd})

    for index in range(24):
        save_image(root / f"train2017/{index:02d}.jpg")
        add_object(index, 2, 0, 0, 8, 8)
        if (label := index % 8 + 1) != 2:
            add_object(index, label, 10, 4, 30, 20)
    add_object(0, 2, 0, 16, 8, 24, is_crowd=1)
    images = [{"id": i, "file_name": f"{i:02d}.jpg", "height": 24, "width": 32} for i in range(24)]
    categories = [{"id": 10 * label, "name": f"class{label}"} for label in range(8, 0, -1)]
    (root / "annotations").mkdir()
    content = {"images": images, "categories": categories, "annotations": annotations}
    (root / "annotations/instances_train2017.json").write_text(json.dumps(content))
    return root
