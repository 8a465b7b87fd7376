"""A second pass over a crop, for an object that is small in the query."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.segmentors.structures import MaskPrediction
from wsod_fss.registry import MODELS
from wsod_fss.structures import extract_crop


@MODELS.register_module()
@dataclass
class QueryZoom:
    """Segments a crop around the first mask, and blends the two predictions.

    The first pass keeps its presence: a crop makes a similar object of another class score higher.

    Attributes:
        size: the crop's input size in pixels; by default the query's.
        context: the crop is this many times the first mask's extent.
        max_area: a crop that covers a larger fraction of the query is skipped.
        min_presence: so is a class whose presence log-odds are lower. Under 0, its mask is empty
            whatever the second pass finds.
        weight: of the second pass in the blend.
        grid_size: crop corners lie on a grid of this many steps.
        trim_ratio: the fraction of the mask that may lie beyond each side of its extent.
    """

    size: int | None = None
    context: float = 1.3
    max_area: float = 0.5
    min_presence: float = -3.0
    weight: float = 0.7
    grid_size: int = 12
    trim_ratio: float = 0.03

    def get_source_size(self, input_size: int) -> int:
        """The smallest crop is a third of the query's side."""
        return 3 * (self.size or input_size)

    def select_crop(self, prediction: MaskPrediction) -> np.ndarray | None:
        """Return xyxy in grid steps, around the mask or else its peak; None to skip the pass."""
        if prediction.presence is not None and prediction.presence.item() < self.min_presence:
            return None
        logits, steps = prediction.logits[0, 0].detach().float().cpu().numpy(), self.grid_size
        mass = (logits > min(0, logits.max() - 1)) * logits.clip(0.2, 4)
        quantiles = self.trim_ratio, 1 - self.trim_ratio
        marginals = (np.cumsum(mass.sum(axis)) / mass.sum() for axis in (0, 1))
        ends = [(np.searchsorted(cdf, quantiles) + np.arange(2)) / len(cdf) for cdf in marginals]
        spans = steps * np.array(ends)
        extent = np.clip(self.context * np.ptp(spans, axis=1), steps / 3, steps)
        extent = 2 * np.ceil(np.maximum(extent, 0.6 * extent.max()) / 2)
        if extent.prod() > self.max_area * steps**2:
            return None
        corner = np.clip(np.rint(spans.mean(axis=1) - extent / 2), 0, steps - extent)
        return np.r_[corner, corner + extent].astype(int)

    def extract_crop(
        self, source: Sequence[np.ndarray], box: np.ndarray, img_shape: tuple[int, int]
    ) -> np.ndarray:
        """Return the (H, W, 3) input of the second pass."""
        shape = (self.size, self.size) if self.size else img_shape
        return extract_crop(source, tuple(box / self.grid_size), shape)

    def upsample(self, prediction: MaskPrediction) -> MaskPrediction:
        """Resize the logits to the multiple of `grid_size` that about doubles them."""
        step = np.ceil(2 * np.array(prediction.logits.shape[2:]) / self.grid_size).astype(int)
        logits = resize(prediction.logits.float(), (self.grid_size * step).tolist())
        return replace(prediction, logits=logits)

    def blend(self, upsampled: MaskPrediction, box: np.ndarray, crop: MaskPrediction) -> None:
        """Blend the second pass's logits into `upsampled`, in place."""
        step = np.array(upsampled.logits.shape[:1:-1]) // self.grid_size
        x1, y1, x2, y2 = (box * np.tile(step, 2)).tolist()
        region = upsampled.logits[..., y1:y2, x1:x2]
        region.lerp_(resize(crop.logits.float(), region.shape[2:]), self.weight)
