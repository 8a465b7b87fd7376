"""Drawing a dataset's samples as the model receives them."""

from pathlib import Path
from typing import Any

import numpy as np
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import Config
from torch import Tensor

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.apis.training import build_dataset
from wsod_fss.datasets.samplers import derive_seed, seed_sample
from wsod_fss.images.drawing import draw_boxes, draw_mask
from wsod_fss.visualization.visualizer import Panels, save_panels


def _convert_to_rgb(image: Tensor) -> np.ndarray:
    return image.flip(0).permute(1, 2, 0).contiguous().numpy()


def _draw_inputs(inputs: Any, sample: Any, classes: list[str], mode: str) -> Panels:
    if isinstance(inputs, dict):
        shots = enumerate(zip(inputs["support"], inputs["support_masks"], strict=True), 1)
        panels = {
            f"support {k}": draw_mask(_convert_to_rgb(x), mask.numpy()) for k, (x, mask) in shots
        }
        query = draw_mask(_convert_to_rgb(inputs["query"]), sample.gt_sem_seg.data[0].numpy())
        return panels | {f"query: {classes[sample.class_index]}": query}
    image, tags = _convert_to_rgb(inputs), sample.get("gt_tags", [])
    names = [classes[label] for label, tag in enumerate(tags) if tag == PRESENT]
    panels = {", ".join(names) or "no tags": image}
    if instances := sample.get("gt_instances"):
        boxes, labels = get_box_tensor(instances.bboxes).numpy(), instances.labels.tolist()
        if mode != "train":  # Boxes for evaluation are in the original image's pixels.
            boxes = boxes * np.tile(sample.get("scale_factor", (1, 1)), 2)
        panels["boxes"] = draw_boxes(image, boxes, [classes[k] for k in labels], labels)
    if "proposals" in sample:
        boxes = sample.proposals.bboxes[:20].numpy()
        panels["first 20 proposals"] = draw_boxes(
            image, boxes, [""] * len(boxes), range(len(boxes))
        )
    return panels


def save_dataset_samples(config: Config, mode: str, count: int, output_directory: Path) -> int:
    """Draw the first `count` samples of `<mode>_dataloader`, and return how many there were."""
    dataset = build_dataset(config, mode)
    classes, count = list(dataset.metainfo["classes"]), min(count, len(dataset))
    for index in range(count):
        with seed_sample(derive_seed(config.get("randomness", {}).get("seed") or 0, index)):
            item = dataset[index]
        panels = _draw_inputs(item["inputs"], item["data_samples"], classes, mode)
        save_panels(output_directory / f"{index:05d}.jpg", [panels])
    return count
