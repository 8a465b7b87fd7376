"""Converting a support's box to a mask."""

from typing import Any

import torch
from torch import Tensor

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.structures import Shot


def find_spanning_threshold(logits: Tensor, is_inside: Tensor, margin: float = 0.15) -> Tensor:
    """The highest threshold, up to 0, whose mask comes within `margin` of each side of the box."""
    peaks = [logits.new_zeros(())]
    for axis in (2, 3):
        profile = logits.masked_fill(~is_inside, -torch.inf).amax(axis)[is_inside.any(axis)]
        width = max(1, round(margin * len(profile)))
        peaks += [profile[:width].median(), profile[-width:].median()]
    return torch.stack(peaks).min()


def convert_box_to_mask(model: Any, shot: Shot, rounds: int = 2, min_ratio: float = 0.1) -> Shot:
    """Segment a shot from its own filled box, while the mask keeps `min_ratio` of the box.

    With an adapter, the box is one exemplar: what resembles it outside the box is ignored. It is
    also tight, so the mask must span it.
    """
    features, is_inside = shot.features, shot.mask == 1
    if model.adapter:
        features = model.adapter.domain.measure_shift(model, [shot]).apply(features)
        model.adapter.probe.prepare(model)
        shot = model.adapter.probe.ignore_similar_patches(shot)
    mask, embedding = shot.mask, model.embed(features)
    for _ in range(rounds):
        logits = model.decode_query(embedding, model.encode_support([embedding], [mask])).logits
        logits = resize(logits.float(), mask.shape[2:])
        threshold = find_spanning_threshold(logits, is_inside) if model.adapter else 0
        predicted = (logits > threshold) & is_inside
        if predicted.sum() < min_ratio * is_inside.sum():
            break
        mask = torch.where(shot.mask == IGNORE_INDEX, shot.mask, predicted.byte())
    return shot._replace(mask=mask)
