"""Packing a pipeline's results into `inputs` and a data sample."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_project
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from wsod_fss.errors import InputError
from wsod_fss.registry import TRANSFORMS

META_KEYS = (
    *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction"),
    *("transformed_image", "class_index", "is_class_absent"),
)


def pack_image(results: dict) -> Tensor:
    """Return `img` as a uint8 (3, H, W) tensor."""
    image = results["img"]
    if "img_norm_cfg" in results:
        raise InputError(
            "Remove Normalize from the pipeline: model.data_preprocessor normalizes the images."
        )
    if image.dtype != np.uint8:
        image = image.clip(0, 255)
    return torch.from_numpy(np.ascontiguousarray(image, np.uint8)).permute(2, 0, 1)


def _pack_mask(mask: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(mask, np.uint8, order="C"))[None]


def _get_metainfo(results: dict) -> dict:
    return {key: results[key] for key in META_KEYS if key in results}


def _pack_instances(instances: list[dict]) -> InstanceData:
    return InstanceData(
        bboxes=torch.tensor([item["bbox"] for item in instances]).float().reshape(-1, 4),
        labels=torch.tensor([item["bbox_label"] for item in instances], dtype=torch.long),
    )


@TRANSFORMS.register_module()
class PackTagInputs(BaseTransform):
    """Packs a uint8 (3, H, W) image and a `DetDataSample`.

    The sample gets `gt_tags` (C,) and `proposals` in input pixels. In test mode it also gets
    `gt_instances`, `ignored_instances` and `gt_label_map` (H, W), in the original image's pixels.
    """

    def transform(self, results: dict) -> dict:
        """Return `inputs` and `data_samples`."""
        sample = DetDataSample(metainfo=_get_metainfo(results))
        if "gt_tags" in results:
            sample.gt_tags = torch.tensor(results["gt_tags"], dtype=torch.int8)
        if "ori_proposals" in results:
            boxes = torch.tensor(results["ori_proposals"], dtype=torch.float32)
            matrix = np.asarray(results.get("homography_matrix", np.eye(3)), np.float32)
            sample.proposals = InstanceData(
                bboxes=bbox_project(boxes, matrix, results["img_shape"])
            )
        if (instances := results.get("instances")) is not None:
            sample.gt_instances = _pack_instances([x for x in instances if not x["ignore_flag"]])
            sample.ignored_instances = _pack_instances([x for x in instances if x["ignore_flag"]])
        if "ori_gt_seg_map" in results:
            # Not `gt_sem_seg`, in which mmdet's visualizer takes 0 for a class.
            sample.gt_label_map = _pack_mask(results["ori_gt_seg_map"])[0]
        return {"inputs": pack_image(results) if "img" in results else {}, "data_samples": sample}


@TRANSFORMS.register_module()
class PackEpisodeInputs(BaseTransform):
    """Packs uint8 `query` (3, H, W), `support` (K, 3, H, W) and `support_masks` (K, H, W).

    The `SegDataSample` gets `gt_sem_seg` (1, H, W), which in test mode has the original size.
    """

    def transform(self, results: dict) -> dict:
        """Return `inputs` and `data_samples`."""
        sample = SegDataSample(metainfo=_get_metainfo(results))
        inputs = {"query": pack_image(results)} if "img" in results else {}
        if (mask := results.get("ori_gt_seg_map", results.get("gt_seg_map"))) is not None:
            sample.gt_sem_seg = PixelData(data=_pack_mask(mask))
        if "source_imgs" in results:
            sample.source_imgs = results["source_imgs"]
        if "support_sources" in results:
            sample.support_sources = results["support_sources"]
        if supports := results.get("supports"):
            if len({shot["gt_seg_map"].shape for shot in supports}) > 1:
                raise InputError("An episode's shots differ in shape. Resize them to one size.")
            inputs["support_masks"] = torch.cat([_pack_mask(x["gt_seg_map"]) for x in supports])
            if "img" in supports[0]:
                inputs["support"] = torch.stack(list(map(pack_image, supports)))
            sample.transformed_supports = [shot.get("transformed_image") for shot in supports]
            if "ori_gt_seg_map" in results:  # For the visualizer.
                sample.support_masks = inputs["support_masks"]
        return {"inputs": inputs, "data_samples": sample}
