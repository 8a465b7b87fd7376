"""`model.backbone`: a registered network with its pretrained weights."""

import copy
import threading
from itertools import pairwise
from typing import Any

import torch
from mmcv.cnn import ConvModule
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from wsod_fss.models.backbones.pretrained import load_pretrained
from wsod_fss.registry import MODELS

_FUSION_LOCK = threading.Lock()


def fold_batch_norms(network: nn.Module) -> None:
    """Fold each batch norm into the convolution that feeds it, where that order is certain."""
    for module in list(network.modules()):
        children = dict(module.named_children())
        pairs = [(name, name.replace("conv", "bn")) for name in children if "conv" in name]
        if isinstance(module, nn.Sequential):
            pairs = list(pairwise(children))
        elif isinstance(module, ConvModule):
            pairs = pairs if module.order[:2] == ("conv", "norm") else []
        elif type(module).__name__ not in ("ResNet", "BasicBlock", "Bottleneck"):
            continue  # Elsewhere, bn1 may precede conv1.
        for first, second in pairs:
            conv, norm = children[first], children.get(second)
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, first, fuse_conv_bn_eval(conv, norm))
                setattr(module, second, nn.Identity())


class FrozenNetwork:
    """An immutable network, with one fused copy for each device and dtype.

    It is not a module, so state dicts, optimizers, EMA and DDP do not see its parameters.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._fused: dict[tuple, nn.Module] = {}

    def __deepcopy__(self, memo: dict) -> "FrozenNetwork":
        return self

    def __reduce__(self) -> tuple:
        return FrozenNetwork, (self.network,)

    def get_fused_module(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """Return a channels-last copy with folded batch norms.

        It shares the memory of unchanged parameters, so `fuse_layers` must not edit one in place.
        """
        with _FUSION_LOCK:
            if (device, dtype) not in self._fused:
                memo = {id(x): nn.Parameter(x.data, False) for x in self.network.parameters()}
                fused: Any = copy.deepcopy(self.network, memo)
                fold_batch_norms(fused)
                if hasattr(fused, "fuse_layers"):
                    fused.fuse_layers(device, dtype)
                fused.to(device, dtype).to(memory_format=torch.channels_last)
                self._fused[device, dtype] = fused
        return self._fused[device, dtype]


class BackboneWrapper(nn.Module):
    """Maps normalized images (B, 3, H, W) to a list of (B, C, h, w) maps, finest first.

    A network that is frozen and pretrained runs fused, in `dtype`, on the input's device, and is
    not saved. Any other network is the child `network`.

    Attributes:
        out_channels: the channels of each level.
        coarsest_channels: those of the levels that have the last level's resolution.
        size_divisor: the patch size of a ViT, else 16.
        mean, std: the RGB normalization that the weights expect, from 0 to 255.
    """

    def __init__(
        self, network: dict, pretrained: str | None, is_frozen: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.config, self.is_frozen, self.dtype = network, is_frozen, dtype
        module = MODELS.build(network)
        module.eval()
        self.size_divisor = getattr(module, "patch_size", 16)
        self.mean = [255 * value for value in getattr(module, "mean", IMAGENET_DEFAULT_MEAN)]
        self.std = [255 * value for value in getattr(module, "std", IMAGENET_DEFAULT_STD)]
        self.pretrained: str | None = None
        self.frozen_network: FrozenNetwork | None = None
        self.network = module.requires_grad_(False) if is_frozen else module
        if pretrained:
            self._load_pretrained(pretrained)
        elif hasattr(module, "init_weights"):
            module.init_weights()
        with torch.no_grad():
            levels = module(torch.zeros(1, 3, 4 * self.size_divisor, 4 * self.size_divisor))
        self.out_channels = [level.shape[1] for level in levels]
        self.coarsest_channels = [x.shape[1] for x in levels if x.shape[2:] == levels[-1].shape[2:]]

    def _load_pretrained(self, name: str) -> None:
        load_pretrained(getattr(self.network, "network", self.network), name)
        self.pretrained = name
        if self.is_frozen:
            self.frozen_network, self.network = FrozenNetwork(self.network), None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state dict's `_metadata` names the weights that it omits."""
        state = super().state_dict(*args, **kwargs)
        if self.frozen_network and hasattr(state, "_metadata"):
            state._metadata[kwargs.get("prefix", "")[:-1]]["pretrained"] = self.pretrained
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: dict, *args: Any) -> None:  # type: ignore[override]
        # MMEngine's inferencers delete `model.pretrained` from the config.
        if metadata.get("pretrained") and self.is_frozen and not self.pretrained:
            self._load_pretrained(metadata["pretrained"])
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def train(self, mode: bool = True) -> "BackboneWrapper":
        """A frozen network stays in evaluation mode."""
        return super().train(mode and not self.is_frozen)

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.frozen_network is None:
            return list(self.network(images))
        network = self.frozen_network.get_fused_module(images.device, self.dtype)
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            return list(network(images.to(self.dtype)))
