"""What detectors and segmentors share: a backbone, a data preprocessor and a precision."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from wsod_fss.errors import InputError
from wsod_fss.models.backbones.wrapper import BackboneWrapper, fold_batch_norms
from wsod_fss.registry import MODELS
from wsod_fss.runtime.device import PRECISIONS


class BackboneModel(BaseModel):
    """The base of every model here.

    Args:
        backbone: any registered module that maps normalized images to a list of feature maps.
        pretrained: its weights: a Hugging Face name, a directory or a .safetensors file.
        freeze_backbone: train the heads only.
        cache_features: let `FeatureCacheHook` keep a frozen backbone's features on disk.
        precision: "fp32", "bf16" or "fp16". Trained weights stay in fp32.
        data_preprocessor: by default `default_preprocessor`, with the backbone's mean and std.
    """

    task: str
    default_preprocessor = "ImagePreprocessor"
    needs_images = False
    """Whether the heads read pixels as well as features."""

    def __init__(
        self,
        backbone: dict,
        pretrained: str | None = None,
        freeze_backbone: bool = True,
        cache_features: bool = False,
        precision: str = "fp32",
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        if cache_features and not freeze_backbone:
            raise InputError("model.cache_features needs model.freeze_backbone=True.")
        if precision not in PRECISIONS:
            raise InputError(f'model.precision is "{precision}". Use fp32, bf16 or fp16.')
        wrapper = BackboneWrapper(backbone, pretrained, freeze_backbone, PRECISIONS[precision])
        defaults = {"type": self.default_preprocessor, "mean": wrapper.mean, "std": wrapper.std}
        super().__init__(MODELS.build({**defaults, **(data_preprocessor or {})}), init_cfg)
        self.backbone, self.cache_features = wrapper, cache_features

    @property
    def device(self) -> torch.device:
        """The device that `to` last moved the model to."""
        return self.data_preprocessor.device

    def get_refined_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that may still be updated at test time."""
        return []

    def optimize_for_inference(self) -> Self:
        """Fold and cast the weights in place. The model can then no longer be trained or saved."""
        fold_batch_norms(self.eval())
        nn.Module.to(self, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.requires_grad_(False)
        for parameter in self.get_refined_parameters():
            parameter.requires_grad_(True)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and not layer.weight.requires_grad:
                layer.to(self.backbone.dtype)  # Once, where autocast would on every call.
        return self

    def autocast(self) -> AbstractContextManager:
        """Return the context in which operations run at the model's precision."""
        if self.backbone.dtype == torch.float32:
            return nullcontext()
        # No cache of cast weights: refinement updates them inside the region.
        return torch.autocast(self.device.type, self.backbone.dtype, cache_enabled=False)

    def forward(self, inputs: Any, data_samples: list | None = None, mode: str = "tensor") -> Any:
        """Return raw outputs ("tensor"), a dict of losses ("loss") or data samples ("predict")."""
        methods: dict = {"tensor": self._forward, "loss": self.loss, "predict": self.predict}
        if mode not in methods:
            raise RuntimeError(f'Invalid mode "{mode}". Use "tensor", "loss" or "predict".')
        with self.autocast():
            return methods[mode](inputs, data_samples)

    def _forward(self, inputs: Any, data_samples: list | None = None) -> Tensor:
        raise NotImplementedError(f'{type(self).__name__} does not define mode="tensor".')

    def loss(self, inputs: Any, data_samples: list) -> dict[str, Tensor]:
        """Return the scalar losses of a batch."""
        raise NotImplementedError

    def predict(self, inputs: Any, data_samples: list) -> list:
        """Add the predictions to `data_samples`, and return them."""
        raise NotImplementedError
