"""Loading images and proposals."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmcv.transforms import LoadImageFromFile as BaseLoadImageFromFile

from wsod_fss.datasets.transforms.geometric import RandomFlip, ResizeToMultiple, flip_images
from wsod_fss.fileio.hashing import hash_file_cached, hash_json
from wsod_fss.images.decoding import read_image, read_reduced_image
from wsod_fss.registry import TASK_UTILS, TRANSFORMS
from wsod_fss.structures import FULL_IMAGE_BOX, CropBox, crop_image, resize_image


def _decode_for_crop(source: Any, long_side: int, crop_box: CropBox) -> np.ndarray:
    """Decode to BGR, as small as leaves `long_side` px in the crop."""
    x1, y1, x2, y2 = crop_box
    rgb, _ = read_reduced_image(source, round(long_side / min(x2 - x1, y2 - y1)))
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR, dst=rgb)


@dataclass(frozen=True)
class TransformedImage:
    """Identifies a model's input by its file and geometry, without decoding it."""

    path: str
    shape: tuple[int, int]
    crop_box: CropBox = FULL_IMAGE_BOX
    flip_direction: str | None = None

    def compute_key(self) -> str:
        """Hash the file's content and the geometry."""
        content = hash_file_cached(Path(self.path))
        return hash_json([content, self.shape, self.flip_direction or False, self.crop_box])

    def load(self) -> np.ndarray:
        """Return the (H, W, 3) BGR pixels."""
        image = _decode_for_crop(self.path, max(self.shape), self.crop_box)
        image = resize_image(crop_image(image, self.crop_box), self.shape)
        return mmcv.imflip(image, self.flip_direction).copy() if self.flip_direction else image


@TRANSFORMS.register_module()
class LoadImageFromFile(BaseLoadImageFromFile):
    """mmcv's loader on this package's decoder: EXIF orientation, HEIC, 16 bits and size limits.

    It reads `source` (a path, a PIL image or an RGB array) if there is one, else `img_path`.
    """

    @property
    def has_default_options(self) -> bool:
        """With other options, mmcv's own decoder runs."""
        is_remote = self.backend_args or self.file_client_args
        return self.color_type == "color" and not (
            self.to_float32 or self.ignore_empty or is_remote
        )

    def transform(self, results: dict) -> dict | None:
        """Set `img`, `img_shape` and `ori_shape`."""
        if not self.has_default_options:
            return super().transform(results)
        rgb = read_image(results["source" if "source" in results else "img_path"])
        image = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


class LoadTransformedImage(BaseTransform):
    """`LoadImageFromFile` fused with the crops, the resize and the flip that follow it.

    The geometry is drawn first, so a JPEG is decoded no larger than needed, and not at all while
    `decodes` is false.
    """

    def __init__(self, steps: Sequence[BaseTransform]) -> None:
        self.steps, self.decodes = steps, True
        self.resize = next(step for step in steps if isinstance(step, ResizeToMultiple))

    @property
    def is_deterministic(self) -> bool:
        """Whether it always gives the whole image, unflipped and at one size."""
        others = [step for step in self.steps if step is not self.resize]
        is_fixed = all(isinstance(step, RandomFlip) and not step.prob for step in others)
        return is_fixed and len(self.resize.sizes) == 1

    def transform(self, results: dict) -> dict:
        """Set `transformed_image`, and all that the fused steps set."""
        for step in self.steps:
            results = step(results)
        shape, crop_box = results["img_shape"], results["crop_box"]
        if "source" not in results:
            geometry = shape, crop_box, results.get("flip_direction")
            results["transformed_image"] = TransformedImage(results["img_path"], *geometry)
        if self.decodes:
            self._decode(results, results.get("source", results.get("img_path")))
            if results.get("flip"):
                flip_images(results)
        return results

    def _decode(self, results: dict, source: Any) -> None:
        crop_box, source_size = results["crop_box"], self.resize.source_size or 0
        long_side = max(*results["img_shape"], 0 if self.resize.source_pyramid else source_size)
        image = _decode_for_crop(source, long_side, crop_box)
        self.resize.resize_pixels(results, image)
        if source_size and self.resize.source_pyramid:  # The scale of the largest crop.
            smallest = _decode_for_crop(source, source_size // 3, FULL_IMAGE_BOX)
            results["source_imgs"].insert(0, crop_image(smallest, crop_box))
        while max(image.shape) < min(source_size, max(results["ori_shape"])):
            image = _decode_for_crop(source, max(image.shape) * 3 // 2, FULL_IMAGE_BOX)
            results["source_imgs"].append(crop_image(image, crop_box))


@TRANSFORMS.register_module()
class GenerateProposals(BaseTransform):
    """Runs a `ProposalSource` for mmdet's inference APIs, which have a pipeline but no dataset.

    It follows `LoadImageFromFile`. In a dataset, the `proposals` argument takes precedence.
    """

    def __init__(self, generator: dict) -> None:
        self.generator = TASK_UTILS.build(generator)

    def transform(self, results: dict) -> dict:
        """Set `ori_proposals`, (N, 4) xyxy in the original image's pixels."""
        rgb = cv2.cvtColor(results["img"], cv2.COLOR_BGR2RGB)
        return results | {"ori_proposals": self.generator(rgb) * np.array(rgb.shape[1::-1] * 2)}
