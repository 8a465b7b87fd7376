"""Convolutional backbones."""

from collections.abc import Sequence
from typing import Any

import timm
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from wsod_fss.errors import InputError
from wsod_fss.registry import MODELS


@MODELS.register_module()
class VGG16Backbone(nn.Module):
    """VGG16 up to conv5_3, at stride 16. The first `frozen_layers` do not train."""

    def __init__(self, frozen_layers: int = 10) -> None:
        super().__init__()
        self.features = make_layers(cfgs["D"][:-1])
        self.features[:frozen_layers].requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.features(images)]


@MODELS.register_module()
class SmallCNN(nn.Module):
    """A few convolutions that train from scratch in seconds, at strides 2, 4 and 4."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        shapes = [(3, channels // 2, 2), (channels // 2, channels, 2), (channels, channels, 1)]
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_width, width, 3, stride, padding=1), nn.ReLU())
            for in_width, width, stride in shapes
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


@MODELS.register_module()
class TimmNetwork(nn.Module):
    """Any timm architecture that has `forward_intermediates`."""

    def __init__(self, architecture: str, out_indices: Sequence[int], **options: Any) -> None:
        super().__init__()
        if not timm.is_model(architecture):
            raise InputError(f'timm has no "{architecture}". See timm.list_models().')
        self.network: Any = timm.create_model(
            architecture, pretrained=False, checkpoint_path=None, num_classes=0, **options
        )
        self.out_indices = list(out_indices)
        self.mean, self.std = (self.network.pretrained_cfg[key] for key in ("mean", "std"))

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(
            images, self.out_indices, norm=True, stop_early=True, intermediates_only=True
        )
