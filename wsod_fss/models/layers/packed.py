"""timm's transformer block, frozen and rebuilt from oneDNN's fused products for x86 CPUs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# e ** -70 leaves bf16 seven orders of magnitude above its underflow.
LOGIT_SHIFT = -70.0


def compute_softmax_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """In bf16, two plain products are twice as fast as the fused kernel."""
    weights = queries @ keys.mT
    return torch.softmax(weights, -1, out=weights) @ values


def compute_sigmoid_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The same softmax, computed faster.

    oneDNN cannot fuse exp into a product. It can fuse a sigmoid, which equals the exponential
    for very negative inputs.
    """
    # Each query's logits now average zero, so its largest cannot underflow.
    keys = keys - keys.mean(dim=-2, keepdim=True)
    shift = keys.new_full(keys.shape[-2:-1], LOGIT_SHIFT)

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = torch.ops.mkldnn._linear_pointwise(queries, keys, shift, "sigmoid", [], "")
        totals = weights.sum(dim=1, keepdim=True)
        if totals.max() > 2**-8:  # The sigmoid has begun to saturate.
            return compute_softmax_attention(queries, keys, values)
        return (weights @ values).div_(totals)

    heads = map(attend, *(part.flatten(0, 1) for part in (queries, keys, values)))
    # Stacked by token, which is the layout that the next layer reads.
    return torch.stack(list(heads), dim=1).unflatten(1, keys.shape[:2]).permute(1, 2, 0, 3)


class PackedLinear:
    """A frozen linear layer in oneDNN's own weight layout, with an output scale folded in."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        scale = torch.ones(linear.out_features) if scale is None else scale
        weight = (linear.weight * scale[:, None]).to(dtype)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 768)
        self.bias = (linear.bias * scale).to(dtype)

    def __call__(self, tokens: Tensor, gelu: bool = False) -> Tensor:
        fused: tuple = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(tokens, self.weight, self.bias, *fused)

    def add_to(self, residual: Tensor, tokens: Tensor) -> Tensor:
        """Return `residual + self(tokens)`, from one kernel."""
        add = torch.ops.mkldnn._linear_pointwise.binary
        return add(tokens, residual, self.weight, self.bias, "add")


class PackedBlock(nn.Module):
    """timm's transformer block, with scales, GELU and residuals fused into its products."""

    def __init__(self, block: Any, dtype: torch.dtype, is_first: bool) -> None:
        super().__init__()
        # A first block's logits are always too far apart for the sigmoid.
        in_bf16 = compute_softmax_attention if is_first else compute_sigmoid_attention
        fused = partial(F.scaled_dot_product_attention, scale=1)
        self.attend = fused if dtype == torch.float32 else in_bf16
        attention = block.attn
        self.heads = attention.num_heads
        query_scale = torch.ones(3, attention.proj.in_features)
        query_scale[0] = attention.scale
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.qkv = PackedLinear(attention.qkv, dtype, query_scale.flatten())
        self.project = PackedLinear(attention.proj, dtype, block.ls1.gamma)
        self.expand = PackedLinear(block.mlp.fc1, dtype)
        self.reduce = PackedLinear(block.mlp.fc2, dtype, block.ls2.gamma)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1))
        attended = self.attend(*qkv.permute(2, 0, 3, 1, 4).contiguous())
        tokens = self.project.add_to(tokens, attended.transpose(1, 2).flatten(2))
        return self.reduce.add_to(tokens, self.expand(self.norm2(tokens), gelu=True))
