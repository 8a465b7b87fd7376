"""A detector's boxes on its own training images, filtered by their tags."""

import copy
from pathlib import Path

from mmengine.config import Config

from wsod_fss.annotations.label_values import PRESENT
from wsod_fss.apis.testing import iterate_predictions, open_detector, open_test_runner
from wsod_fss.datasets.wrappers import describe_dataset, list_leaf_datasets
from wsod_fss.exporters.coco_json import format_coco_json
from wsod_fss.exporters.labels import Box, ImageLabels
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.models.task_modules.instances import filter_by_relative_score


def export_pseudo_boxes(
    config: Config, model: str | Path, out: Path, relative_score_threshold: float = 0.7
) -> int:
    """Write a COCO file, and return its number of boxes. No ground-truth box is read."""
    saved, loader_config, images = open_detector(model), copy.deepcopy(config.train_dataloader), []
    loader_config.update(batch_sampler=None, drop_last=False)
    loader_config.sampler = {"type": "DefaultSampler", "shuffle": False}
    datasets = list_leaf_datasets(loader_config.dataset)  # Without RepeatDataset's duplicates.
    for dataset in datasets:
        dataset.pipeline = list_leaf_datasets(config.test_dataloader.dataset)[0].pipeline
    loader_config.dataset = {"type": "ConcatDataset", "datasets": datasets}
    with open_test_runner(config, saved) as runner:
        loader = runner.build_dataloader(loader_config)
        for sample in iterate_predictions(runner, loader):
            tagged = sample.pred_instances[sample.gt_tags[sample.pred_instances.labels] == PRESENT]
            kept = filter_by_relative_score(tagged, relative_score_threshold)
            rows = zip(
                kept.labels.tolist(), kept.scores.tolist(), kept.bboxes.tolist(), strict=True
            )
            boxes = [Box(k, round(score, 4), [round(x, 2) for x in box]) for k, score, box in rows]
            path, (height, width) = Path(sample.img_path), sample.ori_shape
            # A custom dataset's `img_id` is the path below its image directory.
            is_relative_path = path.as_posix().endswith(f"/{sample.img_id}")
            name = sample.img_id if is_relative_path else path.name
            images.append(ImageLabels(name, height, width, boxes, None))
    description = f"Model-labelled boxes for {describe_dataset(loader.dataset)}"
    text = "".join(format_coco_json(saved.metadata["classes"], lambda: images, description))
    write_atomically(out, text)
    return sum(len(image.boxes or ()) for image in images)
