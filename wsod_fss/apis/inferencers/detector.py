"""Detecting objects in images."""

import math
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wsod_fss.apis.inferencers.base import BaseInferencer
from wsod_fss.apis.inferencers.detection_tiles import merge_tiles
from wsod_fss.datasets.pipelines import find_proposal_config, has_type
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image
from wsod_fss.images.tiling import MIN_TILE_SIZE, Tile, parse_tile_size, plan_tiles
from wsod_fss.registry import TASK_UTILS
from wsod_fss.results import Detections
from wsod_fss.runtime.parallel import split_batches
from wsod_fss.serialization.model_directory import BUNDLED_MODELS

DEFAULT_SCORE_THRESHOLD = 0.4
AUTO_TILE_RATIO = 1.5
"""An image is tiled if its long side exceeds this multiple of the large training images'."""
TILE_OVERLAP_RATIO = 0.25


def convert_to_detections(sample: Any, names: list[str], thresholds: np.ndarray) -> Detections:
    """Return a predicted sample's boxes that reach the (classes,) score `thresholds`."""
    instances = sample.pred_instances.numpy()
    kept = instances.scores >= thresholds.astype(np.float32)[instances.labels]
    arrays = instances.bboxes[kept], instances.scores[kept], instances.labels[kept]
    maps = {name: value.numpy() for name, value in sample.pred_class_maps.items()}
    tag_scores = sample.pred_tag_scores.numpy()
    return Detections(names, sample.ori_shape, *arrays, tag_scores, maps, sample.get("source"))


class WeakDetInferencer(BaseInferencer[Detections]):
    """Calling it with images returns their `Detections`.

    Args:
        model: a model directory or checkpoint; by default the bundled one, for VOC's 20 classes.
        score_thr: drop boxes that score less; by default the model's own threshold, which
            `fit` selects for each class.
        tile_size: also detect in tiles of this many px, or "off". "auto" tiles the images that are
            much larger than those that `fit` trained the model on.
        fast: run at three quarters of the input size.
        batch_size: images per backbone call; by default 1 per CPU core, or 16 on a GPU.
        custom_imports: modules that register the model's custom types.
    """

    task = "detection"

    def __init__(
        self,
        model: str | os.PathLike | None = None,
        *,
        device: str | None = None,
        precision: str = "auto",
        score_thr: float | None = None,
        tile_size: int | str = "auto",
        fast: bool = False,
        batch_size: int | None = None,
        custom_imports: Sequence[str] = (),
    ) -> None:
        if score_thr is not None and not 0 <= score_thr <= 1:
            raise InputError(f"The score threshold is {score_thr}. Give one from 0 to 1.")
        self.tile_size = parse_tile_size(tile_size)
        model = model or BUNDLED_MODELS["detector"]
        super().__init__(model, device, precision, fast, batch_size, custom_imports)
        self.names: list[str] = self.metadata["classes"]
        default = self.metadata.get("score_threshold", DEFAULT_SCORE_THRESHOLD)
        defaults = self.metadata.get("score_thresholds", [default] * len(self.names))
        self.score_thresholds = np.array(
            defaults if score_thr is None else [score_thr] * len(defaults)
        )
        """(classes,): the lowest score of a returned box."""
        self.score_thr = float(self.score_thresholds.min())
        self.identity["score threshold"] = self.score_thr
        if np.ptp(self.score_thresholds):
            self.identity["score threshold"] = self.score_thresholds.tolist()
        if self.tile_size != "auto":
            self.identity["tile size"] = self.tile_size
        preprocessing = self.metadata["preprocessing"]
        proposals = preprocessing.get("proposals", find_proposal_config(preprocessing["pipeline"]))
        if has_type(proposals, "ProposalFile"):
            raise InputError(
                f"{model} reads its proposals from a file. Run it with `wsod-fss test`."
            )
        self.proposals = proposals and TASK_UTILS.build(proposals)

    def _create_results(self, source: Path | np.ndarray, shape: tuple[int, int]) -> dict:
        results = super()._create_results(source, shape)
        if self.proposals:
            results["ori_proposals"] = self.proposals(source) * np.array(shape[::-1] * 2)
        return results

    def _plan_levels(self, shape: tuple[int, int]) -> list[list[Tile]]:
        """Return the tiles of each level, finest first. Each level doubles the tiles' side."""
        side = self.tile_size
        if side == "auto":
            median, large = self.metadata.get("image_sizes", (0, math.inf))
            side = max(median, MIN_TILE_SIZE) if max(shape) > AUTO_TILE_RATIO * large else "off"
        levels: list[list[Tile]] = []
        while isinstance(side, int) and side * (AUTO_TILE_RATIO if levels else 1) < max(shape):
            levels.append(plan_tiles(shape, side, round(TILE_OVERLAP_RATIO * side)))
            side *= 2
        return levels

    def _predict_batch(self, inputs: Any, data_samples: list) -> list[Detections]:
        samples = self.model.predict(inputs, data_samples)
        return [convert_to_detections(x, self.names, self.score_thresholds) for x in samples]

    def _postprocess(self, result: Detections) -> Detections:
        if not (levels := self._plan_levels(result.size)):
            return result
        assert result.source is not None
        rgb = read_image(result.source)
        tiles = [self._detect_in_tiles(rgb, level) for level in levels]
        return merge_tiles(result, tiles, TILE_OVERLAP_RATIO)

    def _detect_in_tiles(self, rgb: np.ndarray, tiles: list[Tile]) -> list[tuple[Tile, Detections]]:
        def detect(batch: list[Tile]) -> list[Detections]:
            inputs = self._pack_tiles([np.ascontiguousarray(rgb[tile.slices]) for tile in batch])
            with torch.no_grad(), self.model.autocast():
                return self._predict_batch(**inputs)

        results = self._map_batches(detect, split_batches(tiles, self.batch_size))
        return list(zip(tiles, chain.from_iterable(results), strict=True))
