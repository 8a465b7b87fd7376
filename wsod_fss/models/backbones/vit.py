"""DINOv2's patch features, with a fast path for CPUs."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.backbones.networks import TimmNetwork
from wsod_fss.models.layers.packed import PackedBlock
from wsod_fss.registry import MODELS
from wsod_fss.runtime.device import cpu_supports_bf16


@MODELS.register_module()
class ViTBackbone(TimmNetwork):
    """The normalized patch tokens of some blocks of a timm ViT, as feature maps."""

    def __init__(self, architecture: str, out_indices: Sequence[int]) -> None:
        # The weights are about to be overwritten, and initializing them takes half a second.
        super().__init__(architecture, out_indices, dynamic_img_size=True, weight_init="skip")
        self.network.blocks = self.network.blocks[: max(out_indices) + 1]
        self.patch_size = self.network.patch_embed.patch_size[0]
        self.get_embeddings = self._compute_embeddings

    def init_weights(self) -> None:
        """Initialize a network without pretrained weights; its tokens are uninitialized memory."""
        self.network.init_weights()

    def fuse_layers(self, device: torch.device, dtype: torch.dtype) -> None:
        """Specialize a frozen copy for inference on `device` in `dtype`."""
        self.get_embeddings = lru_cache(maxsize=64)(self._compute_embeddings)  # type: ignore[assignment]
        is_packable = all(
            hasattr(block.ls1, "gamma") and isinstance(block.mlp.act, nn.GELU)
            for block in self.network.blocks
        )
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        is_fp32 = dtype == torch.float32
        # With AVX2 alone, the packed layers are 10% slower than plain ones.
        has_kernels = torch.cpu._is_avx512_supported() if is_fp32 else cpu_supports_bf16()
        if is_packable and device.type == "cpu" and has_onednn and has_kernels:
            for index, block in enumerate(self.network.blocks):
                self.network.blocks[index] = PackedBlock(block, dtype, is_first=index == 0)

    def _compute_embeddings(self, rows: int, columns: int) -> Tensor:
        """(1, tokens, C): the class and register tokens, then each patch's position embedding."""
        zeros = self.network.pos_embed.new_zeros(1, rows, columns, self.network.embed_dim)
        return self.network._pos_embed(zeros)

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.network.patch_embed(images)
        grid, prefix = patches.shape[1:3], self.network.num_prefix_tokens
        tokens = F.pad(patches.flatten(1, 2), (0, 0, prefix, 0)) + self.get_embeddings(*grid)
        tokens = self.network.norm_pre(tokens)
        maps = []
        for index, block in enumerate(self.network.blocks):
            tokens = block(tokens)
            if index in self.out_indices:
                normalized = self.network.norm(tokens[:, prefix:])
                maps.append(normalized.unflatten(1, grid).permute(0, 3, 1, 2))
        return maps
