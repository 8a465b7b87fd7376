"""SAM 2 as a function from boxes to masks. Needs the extra `[sam]`."""

import threading
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from wsod_fss.errors import InputError
from wsod_fss.fileio.weights import locate_weights
from wsod_fss.structures import resize_image

DEFAULT_SAM_WEIGHTS = "facebook/sam2.1-hiera-tiny"
_LOADING_LOCK = threading.Lock()


class SAMPredictor:
    """Runs at `size` x `size` px; multiples of 224 fit the attention windows without padding."""

    def __init__(self, weights: str, size: int) -> None:
        try:
            import transformers
        except ImportError as error:
            raise InputError(
                'SAM needs an extra. In the project, run: pip install ".[sam]"'
            ) from error
        # The file also holds the video model's weights, which is not worth a warning.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        locate_weights(weights, "config.json")
        self.directory, self.size = locate_weights(weights).parent, size
        self._models: dict[tuple, Any] = {}

    def _get_model(self, device: torch.device, dtype: torch.dtype) -> Any:
        from transformers import Sam2Model

        with _LOADING_LOCK:
            if (device, dtype) not in self._models:
                attention = "eager" if device.type == "cpu" else "sdpa"
                model = Sam2Model.from_pretrained(
                    self.directory, use_safetensors=True, attn_implementation=attention
                )
                model.backbone_feature_sizes = [[self.size // stride] * 2 for stride in (4, 8, 16)]
                model.prompt_encoder.image_embedding_size = (self.size // 16, self.size // 16)
                model.prompt_encoder.input_image_size = self.size
                self._models[device, dtype] = model.to(device, dtype).eval()
        return self._models[device, dtype]

    @torch.no_grad()
    def __call__(self, image: np.ndarray, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return mask logits (N, 3, size / 4, size / 4) and their predicted IoUs (N, 3).

        `image` is (H, W, 3) BGR, and `boxes` (N, 4) normalized xyxy. SAM runs on the boxes'
        device, at the precision of the enclosing autocast region.
        """
        device, dtype = boxes.device, torch.float32
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        model = self._get_model(device, dtype)
        pixels = torch.from_numpy(resize_image(image, (self.size, self.size))).to(device) / 255
        mean, std = map(pixels.new_tensor, (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        images = ((pixels.flip(2) - mean) / std)[None].permute(0, 3, 1, 2).to(dtype)
        with torch.autocast(device.type, enabled=False):
            embeddings = model.get_image_embeddings(images)
        output = model(image_embeddings=embeddings, input_boxes=(boxes * self.size)[None])
        return output.pred_masks[0].float(), output.iou_scores[0].float()
