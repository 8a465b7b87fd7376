"""Predictions for review, which are kept in memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wsod_fss.app.annotation import Annotation, NamedBox, encode_masks
from wsod_fss.app.images import ImageCollection
from wsod_fss.app.jobs import Job
from wsod_fss.errors import InputError
from wsod_fss.jobs.executor import Inferencer
from wsod_fss.results import Detections, Segmentation


@dataclass(frozen=True)
class Prediction:
    """One image's result. `certainty` is 0 if a class's presence is 0.5, and at most 1."""

    annotation: Annotation
    certainty: float
    counts: Counter[str]
    """The number of objects by class name."""


@dataclass
class PredictionSet:
    """The results of one run, keyed by image index in order of arrival."""

    version: str = ""
    """Identifies the supports or the model."""
    classes: list[str] = field(default_factory=list)
    self_check: dict[str, float] = field(default_factory=dict)
    """The segmentor's IoU on its own supports, by class name."""
    predictions: dict[int, Prediction] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


def predict_images(
    job: Job,
    inferencer: Inferencer,
    images: ImageCollection,
    indices: Sequence[int],
    results: PredictionSet,
) -> str:
    """Add the images at `indices` to `results`, in that order, and return the final message."""
    submitted_indices = []

    def iterate_paths() -> Iterator[Path]:
        for index in indices:
            job.raise_if_canceled()
            try:
                path = images.get_path(index)
            except InputError as error:
                results.errors[index] = str(error)
            else:
                submitted_indices.append(index)
                yield path

    job.report_progress("Predicting", len(results.predictions), len(images.names))
    for position, result in enumerate(inferencer.stream(iterate_paths())):
        if isinstance(result, InputError):
            results.errors[submitted_indices[position]] = str(result)
        else:
            results.predictions[submitted_indices[position]] = _convert_result(result)
        job.completed_count = len(results.predictions) + len(results.errors)
    job.log.extend(f"skipped: {message}" for message in results.errors.values())
    return f"Predicted {len(results.predictions)} of {len(images.names)} images."


def _convert_result(result: Segmentation | Detections) -> Prediction:
    size = int(result.size[0]), int(result.size[1])
    if isinstance(result, Segmentation):
        annotation = Annotation(size, masks=encode_masks(result.mask, result.names))
        presence = result.presence
        labels = result.instances.labels if result.instances else np.empty(0, int)
    else:
        objects = zip(result.labels, result.boxes.tolist(), result.scores.tolist(), strict=True)
        annotation = Annotation(size, [NamedBox(result.names[k], *rest) for k, *rest in objects])
        presence, labels = result.tag_scores, result.labels
    counts = Counter(result.names[label] for label in labels)
    return Prediction(annotation, float(np.abs(2 * presence - 1).min()), counts)
