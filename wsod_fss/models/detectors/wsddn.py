"""WSDDN (Bilen and Vedaldi, 2016), a baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor, nn

from wsod_fss.errors import InputError
from wsod_fss.models.detectors.base import DetectorOutput, WeakDetector
from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.models.losses.tag_losses import compute_binary_tag_loss
from wsod_fss.registry import MODELS


@MODELS.register_module()
class WSDDN(WeakDetector):
    """A box's score is a softmax over classes times a softmax over the image's proposals."""

    def __init__(self, roi_extractor: dict, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        in_channels = self.level_channels[-1]
        self.roi_extractor = MODELS.build({**roi_extractor, "in_channels": in_channels})
        self.classifier = nn.Linear(self.roi_extractor.hidden_channels, self.num_classes)
        self.detection_branch = nn.Linear(self.roi_extractor.hidden_channels, self.num_classes)

    def extract_roi_features(
        self, features: PaddedFeatures, proposals: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Return each image's (N, hidden_channels) features."""
        if not all(map(len, proposals)):
            raise InputError(
                f"{type(self).__name__} needs proposals. Set the dataset's `proposals`."
            )
        rois = bbox2roi(list(proposals)).to(self.device)
        return self.roi_extractor(features, rois).split(list(map(len, proposals)))

    def compute_two_stream_scores(self, roi_features: Tensor) -> Tensor:
        """One image's (N, C) scores. Their sum over boxes is the tag's probability."""
        over_classes = self.classifier(roi_features).float().softmax(dim=1)
        return over_classes * self.detection_branch(roi_features).float().softmax(dim=0)

    def compute_box_scores(self, roi_features: Tensor) -> Tensor:
        """One image's (N, C) detection scores."""
        return self.compute_two_stream_scores(roi_features)

    def compute_image_losses(
        self, roi_features: Tensor, boxes: Tensor, tags: Tensor
    ) -> dict[str, Tensor]:
        """The losses of one image, from its (N, 4) proposals and (C,) tags."""
        tag_logits = self.compute_two_stream_scores(roi_features).sum(0).logit(eps=1e-6)
        return {"loss_mil": self.num_classes * compute_binary_tag_loss(tag_logits, tags)}

    def _forward(self, inputs: Any, data_samples: list | None = None) -> Tensor:
        """Return the class logits of each feature location's box, (B, C, h, w)."""
        features = self.extract_feat(inputs, data_samples)
        batch_size, _, height, width = features.valid_mask.shape
        corners = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).float()
        boxes = [torch.cat([corners, corners + 1], dim=1)] * batch_size
        logits = self.classifier(torch.stack(list(self.extract_roi_features(features, boxes))))
        return logits.float().mT.unflatten(2, (height, width))

    def loss(self, inputs: Any, data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        """Return each loss's mean over the images."""
        features = self.extract_feat(inputs, data_samples)
        proposals = self.get_proposals(features, data_samples)
        roi_features = self.extract_roi_features(features, proposals)
        boxes = [item.to(self.device) for item in proposals]
        tags = self.get_tags(data_samples).to(self.device)
        losses = list(map(self.compute_image_losses, roi_features, boxes, tags))
        return {name: torch.stack([item[name] for item in losses]).mean() for name in losses[0]}

    def predict_instances(
        self, features: PaddedFeatures, proposals: Sequence[Tensor]
    ) -> DetectorOutput:
        """Score every proposal for every class."""
        roi_features = self.extract_roi_features(features, proposals)
        rois = bbox2roi(list(proposals))
        repeated = rois.repeat_interleave(self.num_classes, dim=0)
        instances = InstanceData(
            img_indices=repeated[:, 0].long(),
            bboxes=repeated[:, 1:],
            labels=torch.arange(self.num_classes).repeat(len(rois)),
            scores=torch.cat(list(map(self.compute_box_scores, roi_features))).flatten().cpu(),
        )
        tag_scores = [self.compute_two_stream_scores(item).sum(0) for item in roi_features]
        return DetectorOutput(instances, torch.stack(tag_scores).clamp(max=1), {})
