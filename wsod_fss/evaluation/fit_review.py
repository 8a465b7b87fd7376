"""The review of a fitted detector: the evidence for its boxes, and what to annotate next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

from wsod_fss.annotations.label_values import ABSENT, PRESENT, UNKNOWN
from wsod_fss.evaluation.detection import compute_voc_curves
from wsod_fss.evaluation.localization import MATCH_IOU_THRESHOLD
from wsod_fss.evaluation.tables import escape_markdown, format_markdown_table
from wsod_fss.evaluation.tag_review import TagReview
from wsod_fss.results import Detections

DOUBTFUL_TAGS_FILENAME = "doubtful_tags.csv"
# Lower thresholds admit duplicate and misplaced boxes, and higher ones miss an image's further
# objects. Tags reveal neither.
SCORE_THRESHOLDS = np.arange(30, 51) / 100
MIN_VALIDATION_POSITIVES = 3
MIN_DETECTION_RATE, MIN_STABILITY, MAX_FALSE_ALARM_RATE, MIN_AP = 0.6, 0.6, 0.3, 50
MAX_COVERAGE, MAX_POSITIVE_RATIO = 0.6, 0.85
NUM_SUGGESTIONS = 20


class ClassEvidence(NamedTuple):
    """What the validation images show about one class's boxes.

    Attributes:
        detected: for each positive image, whether it has a box at the class's threshold.
        false_alarms: the same for each negative image.
        stable: for each positive image, whether its top box is found again after a flip and a
            change of scale.
        coverage: the median fraction of a positive image that its top box covers.
        ap: the AP in percent on the annotated validation images, or None without any.
        problems: why the evidence is poor; empty if no check failed.
    """

    name: str
    detected: np.ndarray
    false_alarms: np.ndarray
    stable: np.ndarray
    coverage: float
    ap: float | None
    problems: list[str]


class Section(NamedTuple):
    """A part of the review, as plain text and an optional table."""

    title: str
    paragraphs: list[str]
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()


@dataclass
class FitReview(TagReview):
    """Adds the boxes to `TagReview`.

    Attributes:
        detections: each image's detections, without a score threshold.
        perturbed: by image index, the detections in a flipped and rescaled validation image, in
            the original's coordinates.
    """

    detections: Sequence[Detections]
    perturbed: dict[int, Detections]

    @cached_property
    def box_scores(self) -> np.ndarray:
        """(num_images, num_classes): the highest box scores."""
        scores = np.zeros(self.table.tags.shape)
        for row, result in zip(scores, self.detections, strict=True):
            np.maximum.at(row, result.labels, result.scores)
        return scores

    @cached_property
    def score_thresholds(self) -> list[float]:
        """For each class, the median of the thresholds with the best F1 on all tags."""
        thresholds = []
        for tags, scores in zip(self.table.tags.T, self.box_scores.T, strict=True):
            true_positives, false_positives = (
                (scores[tags == state, None] >= SCORE_THRESHOLDS).sum(0)
                for state in (PRESENT, ABSENT)
            )
            denominator = true_positives + false_positives + (tags == PRESENT).sum()
            f1 = 2 * true_positives / np.maximum(denominator, 1)
            best = SCORE_THRESHOLDS[f1 >= f1.max() - 0.02]
            thresholds.append(round(float(np.median(best)), 2))
        return thresholds

    @cached_property
    def evidence(self) -> list[ClassEvidence]:
        """The checks of each class."""
        aps = self._compute_aps()
        return [self._check_class(k, aps.get(k)) for k in range(len(self.table.classes))]

    @property
    def poor_classes(self) -> list[str]:
        """The classes whose localization evidence is poor."""
        return [item.name for item in self.evidence if item.problems]

    def _compute_aps(self) -> dict[int, float]:
        results, classes = [], self.table.classes
        for index in np.flatnonzero(self.held_out).tolist():
            if (boxes := self.table.boxes.get(self.table.images[index])) is None:
                continue
            predicted = self.detections[index]
            rows = np.c_[predicted.boxes, predicted.scores]
            result: dict = {
                "detections": [rows[predicted.labels == k] for k in range(len(classes))]
            }
            for suffix, is_ignored in [("", False), ("_ignore", True)]:
                kept = [
                    box for box in boxes if box.is_ignored == is_ignored and box.name in classes
                ]
                xyxy = np.reshape([box.xyxy for box in kept], (-1, 4))
                result[f"bboxes{suffix}"] = xyxy * (predicted.size[::-1] * 2)
                result[f"labels{suffix}"] = np.array([classes.index(x.name) for x in kept], int)
            results.append(result)
        curves = compute_voc_curves(results, "area") if results else {}
        return {label: 100 * float(curve["ap"]) for label, curve in curves.items()}

    def _check_class(self, label: int, ap: float | None) -> ClassEvidence:
        tags, name = self.table.tags[:, label], self.table.classes[label]
        has_box = self.box_scores[:, label] >= self.score_thresholds[label]
        positives = np.flatnonzero(self.held_out & (tags == PRESENT))
        detected, false_alarms = has_box[positives], has_box[self.held_out & (tags == ABSENT)]
        stable, areas = np.zeros(len(positives), bool), []
        for position, index in enumerate(positives.tolist()):
            result, other = self.detections[index], self.perturbed[index]
            top = result.boxes[result.labels == label][:1]
            areas += list((top[:, 2:] - top[:, :2]).prod(axis=1) / np.prod(result.size))
            scores = other.scores * (other.labels == label)
            matches = other.boxes[scores > 0.7 * scores.max(initial=0)]
            stable[position] = (bbox_overlaps(top, matches) >= MATCH_IOU_THRESHOLD).any()
        coverage = float(np.median(areas or [0]))
        is_tag_only = all(box.name != name for box in chain(*self.table.boxes.values()))
        checks = {
            "too few validation images": len(positives) < MIN_VALIDATION_POSITIVES,
            "missed in many images": detected.sum() < MIN_DETECTION_RATE * len(positives),
            "boxes in images without it": false_alarms.sum()
            > MAX_FALSE_ALARM_RATE * len(false_alarms),
            "boxes move when the image is flipped": stable.sum() < MIN_STABILITY * len(positives),
            "boxes cover most of the image": is_tag_only and coverage > MAX_COVERAGE,
            "in nearly every image": is_tag_only and (tags == PRESENT).mean() > MAX_POSITIVE_RATIO,
            "low AP": ap is not None and ap < MIN_AP,
        }
        problems = [problem for problem, has_failed in checks.items() if has_failed]
        return ClassEvidence(name, detected, false_alarms, stable, coverage, ap, problems)

    @cached_property
    def suggestions(self) -> list[tuple[str, str]]:
        """(image, class) pairs to annotate: the classes take turns, those with poor evidence first.

        A class's images are ranked by how low its best box scores, and by how many of its boxes
        score near the threshold. An untagged image is a candidate if it has such a box.
        """
        tags, thresholds = self.table.tags, np.array(self.score_thresholds)
        uncertainty = np.zeros(tags.shape)
        for row, result in zip(uncertainty, self.detections, strict=True):
            distances = np.abs(result.scores / thresholds[result.labels] - 1)
            np.add.at(row, result.labels, (1 - 2 * distances).clip(0))
        is_candidate = (tags == PRESENT) | ((tags == UNKNOWN) & (uncertainty > 0))
        is_candidate[self.table.is_annotated] = False
        priority = np.log1p(uncertainty) + (tags == PRESENT) * (1 - self.box_scores)
        labels = sorted(range(tags.shape[1]), key=lambda k: not self.evidence[k].problems)
        queues = [
            [(row, k) for row in np.argsort(-priority[:, k], kind="stable") if is_candidate[row, k]]
            for k in labels
        ]
        selected: dict[str, str] = {}
        for row, label in filter(None, chain(*zip_longest(*queues))):
            selected.setdefault(self.table.images[row].name, self.table.classes[label])
        return list(selected.items())[:NUM_SUGGESTIONS]

    def iterate_sections(self) -> Iterator[Section]:
        """Yield the content that the Markdown file and the page share."""
        count = self.held_out.sum()
        summary = [
            f"Validated on {count} of {len(self.held_out)} images, which training did not use. "
            f"Images with boxes: {len(self.table.boxes)}."
        ]
        if poor := self.poor_classes:
            summary.append(f"Localization evidence is poor for: {', '.join(poor)}.")
        summary.append(
            "Only AP measures box quality, and it needs annotated validation images. The other "
            "checks can reveal bad boxes, but cannot confirm good ones: look at the boxes."
        )
        header = ["class", "threshold", "detected", "false alarms", "stable", "box area", "AP"]
        rows = [
            [
                *(item.name, f"{threshold:.2f}"),
                *(
                    f"{x.sum()} of {len(x)}"
                    for x in (item.detected, item.false_alarms, item.stable)
                ),
                f"{item.coverage:.1%}",
                "not measured" if item.ap is None else item.ap,
                "; ".join(item.problems) or "none found",
            ]
            for item, threshold in zip(self.evidence, self.score_thresholds, strict=True)
        ]
        yield Section("Boxes", summary, [*header, "problems"], rows)
        if self.suggestions:
            advice = "Draw every box in these images, then run fit again with --boxes."
            yield Section("Images to annotate next", [advice], ["image", "for"], self.suggestions)
        header = ["class", "images", "tag accuracy", "true positives", "false positives"]
        caveat = "Tag accuracy says nothing about the boxes: a background can predict a tag."
        yield Section("Tags", [caveat], header, self.compute_class_rows())
        text = f"Doubtful tags: {len(self.doubtful_tags)} (see {DOUBTFUL_TAGS_FILENAME})"
        rows = [[*row[:3], f"{row[3]:.2f}"] for row in self.doubtful_tags[:10]]
        yield Section("Doubtful tags", [text], ["image", "class", "tagged", "score"], rows)
        if self.table.notes:
            yield Section("Notes", [f"Note: {note}" for note in self.table.notes])

    def format_markdown(self) -> str:
        """Return the review without its images."""
        blocks = []
        for title, paragraphs, header, rows in self.iterate_sections():
            blocks += [f"## {title}", *map(escape_markdown, paragraphs)]
            blocks += [format_markdown_table(header, rows)] if rows else []
        return "\n\n".join(blocks)
