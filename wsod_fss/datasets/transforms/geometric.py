"""Crops, resizing and flips. Without `img`, they update only the geometry and the mask."""

from collections.abc import Sequence
from functools import partial

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmcv.transforms import RandomFlip as BaseRandomFlip

from wsod_fss.errors import InputError
from wsod_fss.registry import TRANSFORMS
from wsod_fss.structures import FULL_IMAGE_BOX, crop_image, resize_image


def _record_homography(results: dict, scale: np.ndarray, offset: np.ndarray) -> None:
    matrix = np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]], [0, 0, 1]])
    results["homography_matrix"] = matrix @ results.get("homography_matrix", np.eye(3))


@TRANSFORMS.register_module()
class RandomChoiceCrop(BaseTransform):
    """Selects one of a few normalized xyxy `crop_boxes`, so that the features can be cached.

    The following `ResizeToMultiple` applies the crop.
    """

    def __init__(self, crop_boxes: Sequence[Sequence[float]]) -> None:
        self.crop_boxes = [tuple(map(float, box)) for box in crop_boxes]
        for box in self.crop_boxes:
            if not (len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
                raise InputError(f"crop_boxes has {box}. Give (x1, y1, x2, y2), from 0 to 1.")

    def transform(self, results: dict) -> dict:
        """Set `crop_box`."""
        return results | {"crop_box": self.crop_boxes[np.random.randint(len(self.crop_boxes))]}


@TRANSFORMS.register_module()
class CropAroundMask(BaseTransform):
    """Selects a crop of `context` times a support object's extent, and at least `min_side` px.

    A small object then still covers many patches. The following `ResizeToMultiple` applies it.
    """

    def __init__(self, context: float = 1.6, min_side: int = 112) -> None:
        self.context, self.min_side = context, min_side

    def transform(self, results: dict) -> dict:
        """Set `crop_box` from `gt_seg_map`, unless it has no foreground."""
        if "gt_seg_map" not in results:
            raise InputError("CropAroundMask needs a mask. Use it in `support_pipeline`.")
        if not (inside := results["gt_seg_map"] == 1).any():
            return results
        spans = np.array([np.flatnonzero(inside.any(axis))[[0, -1]] for axis in (0, 1)])
        size = np.array(inside.shape[::-1])
        side = max(self.context * (np.ptp(spans, axis=1).max() + 1), self.min_side)
        extent = np.minimum(side, size)
        corner = np.clip(spans.mean(axis=1) + 0.5 - extent / 2, 0, size - extent)
        box = np.r_[corner, corner + extent] / np.tile(size, 2)
        return results | {"crop_box": tuple(box.tolist())}


@TRANSFORMS.register_module()
class ResizeToMultiple(BaseTransform):
    """Applies `crop_box`, then resizes to a square of `size` px.

    Args:
        size: one of several is drawn at random.
        keep_ratio: resize the long side to `size` instead.
        size_divisor: each side is rounded to a multiple of this.
        scale, scale_divisor: then scale each side, in whole steps of `scale_divisor` px.
        source_size: also keep the image in `source_imgs`, at a long side of at least this many px
            where it has them, for the parts of a model that crop the query again.
        source_pyramid: decode a large JPEG at each scale from `size` to `source_size`, not only at
            the largest. It is slower; models of format 1 need it to reproduce their results.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        keep_ratio: bool = False,
        size_divisor: int = 1,
        scale: float = 1.0,
        scale_divisor: int | None = None,
        source_size: int | None = None,
        source_pyramid: bool = False,
    ) -> None:
        self.sizes = [size] if isinstance(size, int) else list(size)
        self.keep_ratio, self.size_divisor, self.source_size = keep_ratio, size_divisor, source_size
        self.source_pyramid = source_pyramid
        self.scale, self.scale_divisor = scale, scale_divisor or size_divisor

    def transform(self, results: dict) -> dict:
        """Set `img_shape`, `scale_factor` and `homography_matrix`; resize `img` and the mask."""
        crop_box = results.setdefault("crop_box", FULL_IMAGE_BOX)
        full = np.array(
            results["img"].shape[1::-1] if "img" in results else results["ori_shape"][::-1]
        )
        extent = full * np.subtract(crop_box[2:], crop_box[:2])
        aspect = extent if self.keep_ratio else np.ones(2)
        size = np.random.choice(self.sizes) if len(self.sizes) > 1 else self.sizes[0]
        # At least two steps, so that the thinnest panorama still has a feature map.
        sides = (
            np.rint(aspect * (size / aspect.max()) / self.size_divisor).clip(2) * self.size_divisor
        )
        sides += np.rint(sides * (self.scale - 1) / self.scale_divisor) * self.scale_divisor
        width, height = map(int, sides)
        scale_factor = sides / extent * results.get("scale_factor", 1)
        results.update(img_shape=(height, width), scale_factor=tuple(scale_factor.tolist()))
        _record_homography(results, sides / extent, -full * crop_box[:2] * sides / extent)
        if "gt_seg_map" in results:
            mask = crop_image(results["gt_seg_map"], crop_box)
            nearest = cv2.INTER_NEAREST_EXACT
            results["gt_seg_map"] = cv2.resize(mask, (width, height), interpolation=nearest)
        if "img" in results:
            self.resize_pixels(results, results["img"])
        return results

    def resize_pixels(self, results: dict, image: np.ndarray) -> None:
        """Set `img` and `source_imgs` from the whole image, decoded at any scale."""
        source = crop_image(image, results.pop("crop_box"))  # A later resize must not crop again.
        results["img"] = resize_image(source, results["img_shape"])
        if self.source_size:
            scale = 2 * self.source_size / max(source.shape[:2])
            if scale < 1 and not self.source_pyramid:
                height, width = (max(round(side * scale), 1) for side in source.shape[:2])
                source = resize_image(source, (height, width))
            results["source_imgs"] = [source]


def flip_images(results: dict) -> None:
    """Flip `img` and `source_imgs`, where `results` has them, along its `flip_direction`."""
    flip = partial(mmcv.imflip, direction=results["flip_direction"])
    if "img" in results:
        results["img"] = flip(results["img"])
    if "source_imgs" in results:
        results["source_imgs"] = list(map(flip, results["source_imgs"]))


@TRANSFORMS.register_module()
class RandomFlip(BaseRandomFlip):
    """mmcv's `RandomFlip`; it also records `homography_matrix`, which proposals follow."""

    def _flip(self, results: dict) -> None:
        flip_images(results)
        direction = results["flip_direction"]
        if "gt_seg_map" in results:
            results["gt_seg_map"] = self._flip_seg_map(results["gt_seg_map"], direction)
        is_flipped = np.array([direction != "vertical", direction != "horizontal"])
        _record_homography(results, 1 - 2 * is_flipped, is_flipped * results["img_shape"][1::-1])
