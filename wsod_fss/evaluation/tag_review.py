"""Validating a fitted detector's tag scores, and finding likely tag errors."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wsod_fss.annotations.label_values import ABSENT, PRESENT
from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.exporters.counts_csv import escape_csv_cell

VALIDATION_RATIO, MIN_VALIDATION_SIZE, MAX_VALIDATION_SIZE = 0.1, 5, 250
# The split leaves each class at least this many positive and non-positive training images.
MIN_TRAINING_EXAMPLES = 5
# Annotated images are validated on only beyond this many for each of their classes.
MIN_ANNOTATED_EXAMPLES = 10
MIN_DISAGREEMENT = 0.9


def split_validation_set(
    tags: np.ndarray, content_hashes: Sequence[str], seed: int, is_annotated: np.ndarray
) -> np.ndarray:
    """Return a (num_images,) bool mask of validation images. None of them has a duplicate."""
    size = np.clip(round(VALIDATION_RATIO * len(tags)), MIN_VALIDATION_SIZE, MAX_VALIDATION_SIZE)
    _, groups, group_sizes = np.unique(content_hashes, return_inverse=True, return_counts=True)
    is_present = tags == PRESENT
    is_example = np.hstack([is_present, ~is_present, is_present & is_annotated[:, None]])
    minimums = np.repeat([*[MIN_TRAINING_EXAMPLES] * 2, MIN_ANNOTATED_EXAMPLES], tags.shape[1])
    spare_counts, held_out = is_example.sum(axis=0) - minimums, np.zeros(len(tags), bool)
    for index in np.random.default_rng(seed).permutation(len(tags)):
        is_unique = group_sizes[groups[index]] == 1
        if size and is_unique and (spare_counts[is_example[index]] > 0).all():
            held_out[index] = True
            spare_counts -= is_example[index]
            size -= 1
    return held_out


@dataclass
class TagReview:
    """A comparison of a model's scores with the tags.

    Attributes:
        table: The tags.
        held_out: (num_images,) bool, True for validation images.
        tag_scores: (num_images, num_classes) image-level scores in [0, 1].
    """

    table: TagTable
    held_out: np.ndarray
    tag_scores: np.ndarray

    def compute_class_rows(self) -> list[list]:
        """Return each class's name, image count, accuracy, true positives and false positives."""
        rows = []
        for index, name in enumerate(self.table.classes):
            tags = self.table.tags[self.held_out, index]
            is_predicted = self.tag_scores[self.held_out, index] > 0.5
            positives, negatives = is_predicted[tags == PRESENT], is_predicted[tags == ABSENT]
            is_correct = np.concatenate([positives, ~negatives])
            rows.append(
                [
                    name,
                    (self.table.tags[:, index] == PRESENT).sum(),
                    f"{is_correct.mean():.0%}" if len(positives) else "too few images",
                    f"{positives.sum()} of {len(positives)}",
                    f"{negatives.sum()} of {len(negatives)}",
                ]
            )
        return rows

    @cached_property
    def doubtful_tags(self) -> list[tuple[str, str, str, float]]:
        """(image, class, tagged state, model score), in order of decreasing disagreement."""
        tags, scores = self.table.tags, self.tag_scores
        disagreement = np.select([tags == PRESENT, tags == ABSENT], [1 - scores, scores])
        # For a class that the model has not learned, it would disagree with every positive tag.
        recall = ((scores > 0.5) & (tags == PRESENT)).sum(0) / (tags == PRESENT).sum(0).clip(1)
        indices = np.argwhere((disagreement > MIN_DISAGREEMENT) & (recall > 0.5))
        return [
            (
                self.table.images[row].name,
                self.table.classes[column],
                "present" if tags[row, column] == PRESENT else "absent",
                float(scores[row, column]),
            )
            for row, column in sorted(indices, key=lambda index: -disagreement[*index])
        ]

    def encode_doubtful_csv(self) -> bytes:
        """Return `doubtful_tags` as CSV in UTF-8, with the byte order mark that Excel needs."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["photo", "class", "tagged", "model_score"])
        writer.writerows(
            [escape_csv_cell(image), escape_csv_cell(name), state, f"{score:.3f}"]
            for image, name, state, score in self.doubtful_tags
        )
        return text.getvalue().encode("utf-8-sig")
