"""What all weakly supervised detectors share: batching, NMS and box coordinates."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

from wsod_fss.errors import InputError
from wsod_fss.models.base import BackboneModel
from wsod_fss.models.layers.padded_features import PaddedFeatures
from wsod_fss.registry import MODELS
from wsod_fss.runtime.parallel import group_indices


class DetectorOutput(NamedTuple):
    """A batch's predictions before NMS.

    Attributes:
        instances: `img_indices`, `bboxes` in feature locations, `labels` and `scores`.
        tag_scores: (B, C) probabilities.
        class_maps: each stage's (B, C, h, w) maps in [0, 1], by name.
    """

    instances: InstanceData
    tag_scores: Tensor
    class_maps: dict[str, Tensor]


def get_input_scale(sample: DetDataSample) -> Tensor:
    """Return (w, h, w, h) of the input image, which converts normalized boxes to its pixels."""
    return torch.tensor(tuple(sample.img_shape[1::-1]) * 2)


class WeakDetector(BackboneModel):
    """The base of detectors that learn from tags. Subclasses define `loss` and `predict_instances`.

    `inputs` is a normalized (B, 3, H, W) tensor or, from the feature cache, a dict whose
    `feats[level][image]` is (C, h, w). A sample has `img_shape`, perhaps `proposals` in input
    pixels, and in training `gt_tags` (C,).

    Args:
        nms_iou, max_boxes: of each image's class-wise NMS.
        nms_pre: the boxes per image that enter it.
        projector: a `LevelProjector`. Without one, only the coarsest levels are read.
    """

    task = "detection"

    def __init__(
        self,
        num_classes: int | None = None,
        nms_iou: float = 0.4,
        max_boxes: int = 100,
        nms_pre: int = 2000,
        projector: dict | None = None,
        **kwargs: Any,
    ) -> None:
        if not num_classes:
            raise InputError("Set model.num_classes. Only wsod-fss's tools read it from the data.")
        super().__init__(**kwargs)
        self.num_classes, self.nms_iou = num_classes, nms_iou
        self.max_boxes, self.nms_pre = max_boxes, nms_pre
        sizes = {"level_channels": self.backbone.out_channels}
        self.projector: Any = projector and MODELS.build({**projector, **sizes})
        self.level_channels = (
            self.projector.out_channels if self.projector else self.backbone.coarsest_channels
        )

    @torch.no_grad()
    def calibrate(
        self, load_batch: Callable[[int], dict], num_samples: int, num_locations: int = 64
    ) -> None:
        """Fit the projector once, on about `num_locations` locations of each image and level."""
        if not self.projector or self.projector.is_fitted:
            return
        samples = []
        for index in range(0, num_samples, max(num_samples // self.projector.num_images, 1)):
            ((_, levels),) = self._extract_groups(**load_batch(index))
            tokens = (level[0].flatten(1).mT.float().cpu() for level in levels)
            samples.append([x[:: max(len(x) // num_locations, 1)].clone() for x in tokens])
        self.projector.fit(list(map(torch.cat, zip(*samples, strict=True))))

    def _extract_groups(
        self, inputs: Tensor | dict, data_samples: Sequence[DetDataSample] | None
    ) -> Iterator[tuple[list[int], list]]:
        """Yield the indices and the levels of each image shape, as padding changes features."""
        if isinstance(inputs, dict):
            for indices in group_indices(item.shape for item in inputs["feats"][-1]):
                yield indices, [[level[i] for i in indices] for level in inputs["feats"]]
            return
        shapes = [tuple(sample.img_shape[:2]) for sample in data_samples or []]
        shapes = shapes or [tuple(inputs.shape[2:])] * len(inputs)
        for indices in group_indices(shapes):
            height, width = shapes[indices[0]]
            images = inputs if len(indices) == len(inputs) else inputs[indices]
            yield indices, self.backbone(images[:, :, :height, :width])

    def project_levels(self, levels: Sequence) -> Sequence:
        """Apply the projector, if any, to `levels[level][image]` of images of one shape."""
        return self.projector(levels) if self.projector else levels

    def extract_feat(
        self, inputs: Tensor | dict, data_samples: Sequence[DetDataSample] | None = None
    ) -> PaddedFeatures:
        """Run the backbone once for each distinct `img_shape`, and pad the features."""
        per_image: dict[int, tuple] = {}
        for indices, levels in self._extract_groups(inputs, data_samples):
            images = zip(*self.project_levels(levels), strict=True)
            per_image.update(zip(indices, images, strict=True))
        ordered = (per_image[index] for index in range(len(per_image)))
        return PaddedFeatures.from_levels(list(zip(*ordered, strict=True)))

    def get_tags(self, data_samples: Sequence[DetDataSample]) -> Tensor:
        """Return the (B, C) tags, on the CPU."""
        if "gt_tags" not in data_samples[0]:
            raise InputError("The samples have no gt_tags. End the pipeline with PackTagInputs.")
        tags = torch.stack([torch.as_tensor(sample.gt_tags).cpu() for sample in data_samples])
        self.check_num_classes(tags.shape[1])
        return tags

    def check_num_classes(self, count: int) -> None:
        """Raise unless the data's class `count` equals `num_classes`."""
        if count != self.num_classes:
            raise InputError(
                f"model.num_classes is {self.num_classes}, but the data has {count} classes. "
                "Set it to None to read it from the data."
            )

    @staticmethod
    def get_proposals(
        features: PaddedFeatures, data_samples: Sequence[DetDataSample]
    ) -> list[Tensor]:
        """Return each image's (N, 4) proposals in feature locations, on the CPU."""
        return [
            sample.proposals.bboxes.cpu() / get_input_scale(sample) * features.get_box_scale(index)
            if "proposals" in sample
            else torch.zeros(0, 4)
            for index, sample in enumerate(data_samples)
        ]

    def predict_instances(
        self, features: PaddedFeatures, proposals: Sequence[Tensor]
    ) -> DetectorOutput:
        """Detect in a batch without padding."""
        raise NotImplementedError

    def predict(
        self, inputs: Tensor | dict, data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        """Add `pred_instances`, `pred_tag_scores` (C,) and `pred_class_maps`, all on the CPU.

        Boxes are in the original image's pixels or, without `rescale`, in the input's.
        """
        if "gt_tags" in data_samples[0]:  # Otherwise a metric would pair the wrong classes.
            self.check_num_classes(len(data_samples[0].gt_tags))
        for indices, levels in self._extract_groups(inputs, data_samples):
            features = PaddedFeatures.from_levels(self.project_levels(levels))
            samples = [data_samples[index] for index in indices]
            output = self.predict_instances(features, self.get_proposals(features, samples))
            instances, tag_scores = output.instances.cpu(), output.tag_scores.float().cpu()
            maps = {name: value.float().cpu() for name, value in output.class_maps.items()}
            for index, sample in enumerate(samples):
                selected = instances[instances.img_indices == index]
                boxes = (selected.bboxes / features.get_box_scale(index)).clamp(0, 1)
                boxes = boxes * get_input_scale(sample)
                if rescale:
                    boxes = boxes / torch.tensor(tuple(sample.get("scale_factor", (1, 1))) * 2)
                    if "ori_shape" in sample:  # Division may overshoot by a rounding error.
                        boxes = boxes.clamp(max=torch.tensor(tuple(sample.ori_shape[1::-1]) * 2))
                scores, labels = selected.scores.float(), selected.labels
                sample.pred_instances = self._apply_nms(boxes, scores, labels)
                sample.pred_tag_scores = tag_scores[index]
                sample.pred_class_maps = {name: value[index] for name, value in maps.items()}
        return data_samples

    def _apply_nms(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> InstanceData:
        scores = scores * (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        kept = scores.argsort(descending=True, stable=True)[: self.nms_pre]
        kept = kept[scores[kept] > 0]
        kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], self.nms_iou)]
        return InstanceData(bboxes=boxes, scores=scores, labels=labels)[kept[: self.max_boxes]]
