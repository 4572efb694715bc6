"""Ridge regression. One eigendecomposition gives, for every penalty, each group's answers as if it were left out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)  # for inputs whose squared length is 1 on average
_MOST_COMPONENTS = 1200
_NEGLIGIBLE = 1e-4  # an eigenvalue that is rounding error, or that any of the penalties would silence


@dataclass(frozen=True)
class Components:
    """Centred inputs in their principal components. A linear model with an L2 penalty is the same on either."""

    scores: Tensor  # (examples, components), with orthogonal columns
    to_inputs: Callable[[Tensor], Tensor]  # from weights (components, outputs) to weights (inputs, outputs)


@dataclass(frozen=True)
class RidgeFit:
    weight: Tensor  # (components, outputs)
    bias: Tensor
    held_out: Tensor  # each example's outputs from the fit without its group
    hat_root: Tensor  # times its transpose, the matrix that turns targets into fitted outputs


def principal_components(inputs: Tensor) -> Components:
    """Those of centred `inputs` (examples, features). If both are many, only within the span of some examples."""
    count, width = inputs.shape
    if width <= min(count, _MOST_COMPONENTS):
        axes = _eigenvectors(inputs.T @ inputs)[1]
        return Components(inputs @ axes, lambda weights: axes @ weights)
    is_whole = count <= _MOST_COMPONENTS
    sample = inputs if is_whole else inputs[torch.linspace(0, count - 1, _MOST_COMPONENTS).long()]
    values, vectors = _eigenvectors(sample @ sample.T)
    mixing = vectors / values.sqrt()  # the axes are these mixtures of the sample, and too large to be worth forming
    if is_whole:
        return Components(vectors * values.sqrt(), lambda weights: sample.T @ (mixing @ weights))
    inner = principal_components(inputs @ sample.T @ mixing)
    return Components(inner.scores, lambda weights: sample.T @ (mixing @ inner.to_inputs(weights)))


def fit_ridge(
    scores: Tensor, targets: Tensor, group_id: np.ndarray, penalties: tuple[float, ...] = _PENALTIES
) -> RidgeFit:
    """The fit from principal components' `scores` to `targets` (examples, outputs), with a free intercept.

    Of the `penalties` it takes the one with the least squared error when each `group_id` is left out in turn.
    """
    variances, mean = scores.square().sum(0).clamp(min=_NEGLIGIBLE), targets.mean(0)
    basis = scores / variances.sqrt()
    projected = basis.T @ (targets - mean)
    constant = torch.full((len(targets), 1), len(targets) ** -0.5)

    def fit(penalty: float) -> RidgeFit:
        kept = variances / (variances + penalty)
        hat_root = torch.cat([basis * kept.sqrt(), constant], 1)
        weight = (kept / variances.sqrt())[:, None] * projected
        return RidgeFit(weight, mean, _left_out(hat_root, targets, group_id), hat_root)

    return min(map(fit, penalties), key=lambda fitted: float((fitted.held_out - targets).square().sum()))


def held_out_within(fit: RidgeFit, targets: Tensor, group_id: np.ndarray, kept: np.ndarray) -> Tensor:
    """What `held_out` would be, had the `fit` seen only the `kept` examples of these `targets` and groups."""
    own, others = fit.hat_root[kept].double(), fit.hat_root[~kept].double()
    factor = torch.linalg.cholesky(torch.eye(own.shape[1]) * (1 + 1e-6) - others.T @ others)
    hat_root = torch.linalg.solve_triangular(factor, own.T, upper=False).T.float()
    return _left_out(hat_root, targets[kept], group_id[kept])


def _left_out(hat_root: Tensor, targets: Tensor, group_id: np.ndarray) -> Tensor:
    """A group's errors when it is left out are its errors in the whole fit, without its pull on that fit."""
    errors = targets - hat_root @ (hat_root.T @ targets)
    for rows in _by_size(group_id):
        own = hat_root[rows]
        errors[rows] = torch.linalg.solve(torch.eye(rows.shape[1]) - own @ own.mT, errors[rows])
    return targets - errors


def _eigenvectors(gram: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(gram)
    matters = values >= min(_NEGLIGIBLE * 10, float(values[-1]))
    return values[matters].clamp(min=_NEGLIGIBLE), vectors[:, matters]


def _by_size(group_id: np.ndarray) -> list[Tensor]:
    """The rows of all groups of each size, shaped (groups, size), so that they can be solved together."""
    _, group, sizes = np.unique(group_id, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    return [torch.from_numpy(order[sizes[group[order]] == size].reshape(-1, size)) for size in np.unique(sizes)]
