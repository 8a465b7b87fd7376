"""The correlation: kernels fitted to the support, applied to every patch of the query."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod_fss.models.layers.tokens import SupportTokens
from wsod_fss.registry import MODELS


def solve_conjugate_gradients(
    apply: Callable[[Tensor], Tensor], targets: Tensor, steps: int = 16
) -> Tensor:
    """Solve apply(x) = targets, row by row. Unlike a factorization, this exports to ONNX."""
    solution, residual, direction = torch.zeros_like(targets), targets, targets
    error = residual.square().sum(-1, keepdim=True)
    for _ in range(steps):
        image = apply(direction)
        step = error / ((direction * image).sum(-1, keepdim=True) + 1e-20)
        solution, residual = solution + step * direction, residual - step * image
        previous, error = error, residual.square().sum(-1, keepdim=True)
        direction = residual + error / (previous + 1e-20) * direction
    return solution


@MODELS.register_module()
class KernelCorrelation(nn.Module):
    """Prototypes on every level, and ridge regressions on the last.

    A regression is (weight of the support's background, weight of the training moment, ridge).
    """

    regressions: Tensor

    def __init__(
        self,
        regressions: Sequence[tuple[float, float, float]] = ((1, 0.5, 0.003), (0.1, 8, 0.003)),
    ) -> None:
        super().__init__()
        self.register_buffer("regressions", torch.tensor(regressions).float(), persistent=False)

    def count_maps(self, levels: int) -> int:
        """Return the number of maps that `forward` computes."""
        return 3 * levels + 2 * len(self.regressions)

    def fit(self, support: SupportTokens, moment: Tensor) -> tuple[Tensor, Tensor]:
        """Return prototypes (B, L, 2, D) and regression weights (B, regressions, D)."""
        sides = [side.flatten(2, 3) for side in (support.foreground, support.background)]
        means = torch.stack([side.mean(dim=2, dtype=torch.float32) for side in sides], dim=2)
        with torch.autocast(moment.device.type, enabled=False):
            foreground, background = (side[:, -1].float() for side in sides)
            background_weight, moment_weight, ridge = self.regressions.mT[..., None]

            def apply_normal_matrix(kernels: Tensor) -> Tensor:
                gram = kernels @ foreground.mT @ foreground + background_weight * (
                    kernels @ background.mT @ background
                )
                return (
                    gram / foreground.shape[1]
                    + moment_weight * (kernels @ moment)
                    + ridge * kernels
                )

            targets = means[:, -1, :1].expand(-1, len(self.regressions), -1)
            return F.normalize(means, dim=3), solve_conjugate_gradients(
                apply_normal_matrix, targets
            )

    def forward(self, query: Tensor, kernels: tuple[Tensor, Tensor]) -> Tensor:
        """(B, L, N, D) -> (B, maps, N)."""
        prototypes, regressions = kernels
        to_foreground, to_background = (prototypes @ query.mT).float().unbind(dim=2)
        fitted = (regressions @ query[:, -1].mT).float()
        relative = [
            maps / maps.amax(2, keepdim=True).clamp(min=0.05) for maps in (to_foreground, fitted)
        ]
        return torch.cat(
            [to_foreground, to_background, fitted, *(maps.clamp(min=-1) for maps in relative)], 1
        )
