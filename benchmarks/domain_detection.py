"""The detection rows of `domains.py`: `fit` with default settings, then the test split's mAP."""

import csv
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from domain_datasets import Sample

from wsod_fss.apis import WeakDetInferencer, fit
from wsod_fss.evaluation.detection import compute_voc_curves

ANNOTATED_IMAGES_PER_CLASS = 5
SCORE_THRESHOLD = 0.001


def write_tags(path: Path, samples: list[Sample], root: Path) -> None:
    """Write each image's classes as a CSV table."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "tags"])
        for sample in samples:
            names = sorted({item.name for item in sample.instances})
            writer.writerow([sample.path.relative_to(root), ";".join(names)])


def write_boxes(path: Path, samples: list[Sample], root: Path, names: list[str]) -> None:
    """Write all boxes of each class's first images as a COCO file."""
    selected: set[int] = set()
    for name in names:
        indices = [index for index, sample in enumerate(samples) if len(sample.get_boxes(name))]
        selected.update(indices[:ANNOTATED_IMAGES_PER_CLASS])
    content = {
        "categories": [{"id": label, "name": name} for label, name in enumerate(names)],
        "images": [
            {"id": i, "file_name": str(samples[i].path.relative_to(root))} for i in selected
        ],
        "annotations": [
            {"image_id": index, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index in selected
            for label, name in enumerate(names)
            for x1, y1, x2, y2 in samples[index].get_boxes(name).tolist()
        ],
    }
    path.write_text(json.dumps(content))


def score_detector(model: Path, samples: list[Sample], names: list[str]) -> dict[str, float]:
    """Return the 11-point AP at IoU 0.5, in percent, of each class that `samples` contain."""
    detector, results = WeakDetInferencer(model, score_thr=SCORE_THRESHOLD), []
    for sample, predicted in zip(samples, detector([x.path for x in samples]), strict=True):
        rows = np.c_[predicted.boxes, predicted.scores]
        predicted_names = np.array(predicted.names)[predicted.labels]
        results.append(
            {
                "detections": [rows[predicted_names == name] for name in names],
                "bboxes": np.array([item.box for item in sample.instances]).reshape(-1, 4),
                "labels": np.array([names.index(item.name) for item in sample.instances], int),
            }
        )
    return {names[k]: 100 * x["ap"] for k, x in compute_voc_curves(results, "11points").items()}


def measure_detection(
    name: str, splits: dict[str, list[Sample]], with_boxes: bool, limit: int | None
) -> dict[str, float]:
    """Return each class's AP in percent, from the first `limit` images of each split."""
    train, test = splits["train"][:limit], splits["test"][:limit]
    names = sorted({item.name for sample in train + test for item in sample.instances})
    root = Path(os.path.commonpath([sample.path.parent for sample in train]))
    with tempfile.TemporaryDirectory(prefix=name) as directory:
        tags, boxes, model = (Path(directory, x) for x in ("tags.csv", "boxes.json", "model"))
        write_tags(tags, train, root)
        if with_boxes:
            write_boxes(boxes, train, root, names)
        print(fit(root, tags, boxes=boxes if with_boxes else None, out=model).text, flush=True)
        return score_detector(model, test, names)
