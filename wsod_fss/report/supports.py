"""The report's data for the support set: each image with its mask, and the self-check scores."""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.annotations.masks.supports import SupportSet, SupportShot
from wsod_fss.exporters.labels import find_labels
from wsod_fss.fileio.text import format_truncated_list
from wsod_fss.images.drawing import downscale_image, draw_mask, encode_jpeg

MIN_RELIABLE_IOU = 0.5
PREVIEW_SIDE = 480
MAX_CONTEXT_RATIO = 8
"""A preview is cropped to at most this many times the side of the annotated region."""


@dataclass
class ShotPreview:
    """One support image with its mask drawn."""

    jpeg_base64: str
    classes: list[tuple[int, bool]]
    """Each 0-based class of the mask, and whether it was annotated only with boxes."""
    notes: list[str]


@dataclass
class SupportPreview:
    """The support set's part of the report."""

    shots: list[ShotPreview]
    scores: dict[str, str]
    warning: str | None


def create_support_preview(support: SupportSet, self_check: Mapping[str, float]) -> SupportPreview:
    """Render a support set. `self_check` maps class names to an IoU from 0 to 1."""
    return SupportPreview(
        list(map(_create_shot_preview, support.shots)),
        format_self_check_scores(self_check),
        format_self_check_warning(self_check),
    )


def format_self_check_scores(self_check: Mapping[str, float]) -> dict[str, str]:
    """Format each IoU, rounded down so that none below `MIN_RELIABLE_IOU` appears to reach it."""
    return {
        name: f"{math.floor(round(100 * iou, 4)) / 100:.2f}" for name, iou in self_check.items()
    }


def format_self_check_warning(self_check: Mapping[str, float]) -> str | None:
    """Name the classes whose IoU is below `MIN_RELIABLE_IOU`. Returns None if there are none."""
    names = [f'"{name}"' for name, iou in self_check.items() if iou < MIN_RELIABLE_IOU]
    if not names:
        return None
    return (
        f"the masks of {format_truncated_list(names)} are unreliable: the self-check IoU is under "
        f"{MIN_RELIABLE_IOU}. Give more or better examples with --support."
    )


def _create_shot_preview(shot: SupportShot) -> ShotPreview:
    is_foreground = cv2.inRange(shot.labels, 1, IGNORE_INDEX - 1)
    x, y, width, height = cv2.boundingRect(is_foreground)
    side = max(PREVIEW_SIDE, MAX_CONTEXT_RATIO * max(width, height))
    top, left = (
        max(0, min(center - side // 2, length - side))
        for center, length in zip((y + height // 2, x + width // 2), shot.labels.shape, strict=True)
    )
    crop = np.s_[top : top + side, left : left + side]
    rgb = downscale_image(shot.image[crop], PREVIEW_SIDE)
    labels = cv2.resize(shot.labels[crop], rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    overlay = draw_mask(rgb, labels)
    is_ignored = labels == IGNORE_INDEX
    overlay[is_ignored] = overlay[is_ignored] // 3 + 85
    notes = {"cropped": side < max(shot.labels.shape), "gray is ignored": is_ignored.any()}
    values = [label + 1 for label in find_labels(shot.labels) if label + 1 != IGNORE_INDEX]
    return ShotPreview(
        base64.b64encode(encode_jpeg(overlay)).decode(),
        [(value - 1, value in shot.box_labels) for value in values],
        [note for note, applies in notes.items() if applies],
    )
