"""Data preprocessors. Data samples stay on the CPU, so reading a tag never synchronizes a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from wsod_fss.errors import InputError
from wsod_fss.models.layers.padded_features import stack_padded
from wsod_fss.registry import MODELS


@MODELS.register_module()
class ImagePreprocessor(BaseDataPreprocessor):
    """Stacks uint8 (3, H, W) images into a normalized, padded, float (B, 3, H, W) batch.

    Cached features, which arrive as a dict, are only moved to the device.

    Args:
        mean, std: per output channel, from 0 to 255.
        bgr_to_rgb: reverse the channels first, as pipelines carry BGR.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        bgr_to_rgb: bool = True,
        non_blocking: bool = False,
    ) -> None:
        super().__init__(non_blocking)
        self.bgr_to_rgb = bgr_to_rgb
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, 3), in the output's channel order -> channels-last (B, 3, H, W)."""
        return ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)

    def denormalize(self, image: Tensor) -> np.ndarray:
        """One normalized (3, H, W) image -> uint8 (H, W, 3), in the pipeline's channel order."""
        pixels = (image.permute(1, 2, 0) * self.std + self.mean).round().clamp(0, 255).byte()
        return (pixels.flip(2) if self.bgr_to_rgb else pixels).contiguous().cpu().numpy()

    def stack_images(self, images: Sequence[Tensor | np.ndarray]) -> Tensor:
        """(3, H, W) tensors or (H, W, 3) arrays from a pipeline -> normalized (B, 3, H, W)."""
        pixels = [
            image.permute(1, 2, 0) if isinstance(image, Tensor) else torch.from_numpy(image)
            for image in images
        ]
        batch = self.cast_data(stack_padded(pixels))
        return self.normalize(batch.flip(3) if self.bgr_to_rgb else batch)

    def _convert_inputs(self, inputs: Any) -> Any:
        return self.cast_data(inputs) if isinstance(inputs, dict) else self.stack_images(inputs)

    def forward(self, data: dict, training: bool = False) -> dict:
        inputs = self._convert_inputs(data["inputs"])
        return {"inputs": inputs, "data_samples": data.get("data_samples")}


@MODELS.register_module()
class EpisodePreprocessor(ImagePreprocessor):
    """Stacks each entry of `PackEpisodeInputs`; `FewShotSegmentor` lists the resulting shapes."""

    def _convert_inputs(self, inputs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, items in inputs.items():
            if key.endswith("_feats"):
                converted[key] = self.cast_data(items)
            elif len({item.shape for item in items}) > 1:
                raise InputError(
                    f'The "{key}" tensors of a batch of episodes differ in shape. Resize them to '
                    "one size, or use --batch-size 1."
                )
            elif key == "query":
                converted[key] = self.stack_images(items)
            elif key == "support":
                shots = [shot for episode in items for shot in episode]
                converted[key] = self.stack_images(shots).unflatten(0, (len(items), -1))
            else:
                converted[key] = self.cast_data(torch.stack(list(items)))
        return converted
