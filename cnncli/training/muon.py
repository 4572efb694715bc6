"""Muon: momentum, orthogonalised. torch's takes no convolution filters, and like timm's it insists on bf16."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients
_ITERATIONS = 5
_TURN = 10  # of filters with a fixed norm in one step, for each unit of the rate


class Muon(torch.optim.Optimizer):
    def __init__(
        self, groups: Iterable[dict[str, Any]], momentum: float, dtype: torch.dtype, fixed_norm: bool = False
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum})
        self.dtype, self.fixed_norm = dtype, fixed_norm

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
                direction = weight.grad.lerp(average, group["momentum"]).flatten(1)
                if self.fixed_norm:  # growing weights would slow their own learning, unevenly between layers
                    rate = group["lr"] * _TURN
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                else:  # scaled to the size of an AdamW update, so that one rate suits both
                    rate = group["lr"] * 0.2 * max(direction.shape) ** 0.5
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(_orthogonal(direction, self.dtype).view(weight.shape), alpha=rate)


def _orthogonal(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with its singular values brought near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = (wide / wide.norm().clamp(min=1e-7)).to(dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if is_tall else wide).contiguous()
