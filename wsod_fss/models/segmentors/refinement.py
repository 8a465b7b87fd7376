"""BriNet's online refinement (Eq. 5), for any segmentor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from wsod_fss.annotations.label_values import IGNORE_INDEX
from wsod_fss.models.layers.resizing import resize
from wsod_fss.models.losses.mask_losses import compute_cross_entropy
from wsod_fss.models.segmentors.base import FewShotSegmentor
from wsod_fss.models.segmentors.structures import FeatureBatch, MaskPrediction, Shot
from wsod_fss.registry import MODELS


def compute_foreground_iou(logits: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
    """The IoU over all shots' valid pixels together."""
    intersections, unions = [], []
    for shot_logits, mask in zip(logits, masks, strict=True):
        predicted = (resize(shot_logits.float(), mask.shape[2:]) > 0) & (mask != IGNORE_INDEX)
        intersections.append((predicted & (mask == 1)).sum())
        unions.append((predicted | (mask == 1)).sum())
    return torch.stack(intersections).sum() / torch.stack(unions).sum().clamp(min=1)


@contextmanager
def restore_parameters(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Undo the block's updates of `parameters` when it ends."""
    saved = [parameter.detach().clone() for parameter in parameters]
    try:
        yield
    finally:
        for parameter, value in zip(parameters, saved, strict=True):
            parameter.data.copy_(value)


@MODELS.register_module()
class OnlineRefinement:
    """Segments the supports from the query's predicted mask, and trains on their ground truth.

    It takes up to `steps` SGD steps at `lr`, and stops once the supports' IoU exceeds a threshold
    that decays from `threshold`. The backbone runs once; both directions share each embedding.
    """

    def __init__(self, steps: int = 20, threshold: float = 0.8, lr: float = 0.025) -> None:
        self.steps, self.threshold, self.lr = steps, threshold, lr

    def get_iou_threshold(self, step: int) -> float:
        """t_i = t_0 (N - 1) / (N + i), counting steps from 0."""
        return self.threshold * (self.steps - 1) / (self.steps + step)

    def __call__(
        self, model: FewShotSegmentor, query: FeatureBatch, shots: Sequence[Shot]
    ) -> MaskPrediction:
        parameters = list(model.get_refined_parameters())
        masks = [shot.mask for shot in shots]
        # An unweighted loss would undo the foreground weighting of training.
        criterion = partial(compute_cross_entropy, foreground_weight=model.foreground_weight)
        with restore_parameters(parameters), torch.enable_grad():
            for step in range(self.steps + 1):
                query_embedding = model.embed(query)
                shot_embeddings = [model.embed(shot.features) for shot in shots]
                with torch.no_grad():
                    support = model.encode_support(shot_embeddings, masks)
                    prediction = model.decode_query(query_embedding, support)
                pseudo_mask = (resize(prediction.compute_scores(), masks[0].shape[2:]) > 0.5).byte()
                if step == self.steps or not pseudo_mask.any():
                    break
                swapped = model.encode_support([query_embedding], [pseudo_mask])
                logits = [model.decode_query(shot, swapped).logits for shot in shot_embeddings]
                if compute_foreground_iou(logits, masks) > self.get_iou_threshold(step):
                    break
                loss = torch.stack(list(map(criterion, logits, masks))).mean()
                gradients = torch.autograd.grad(loss, parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.data.sub_(gradient, alpha=self.lr)
        return prediction
