"""Fitting a head on fixed features, by pure functions, with its regularisation chosen on held-out images."""

import copy
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.nn.losses import Loss

FOLDS = 5

_PENALTIES = (1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1)  # on the squared weights, against the summed loss
_WEIGHT_DECAYS = (0.01, 1.0, 5.0)
_SHRINKAGES = (0.003, 0.03, 0.2, 0.6)
_ENOUGH_TO_SHRINK = 500  # held-out images


@dataclass(frozen=True)
class Examples:
    features: Tensor
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class LinearFit:
    weight: Tensor
    bias: Tensor
    held_out_logits: Tensor | None  # those that chose the penalty


def fit_linear(train: Examples, loss: Loss, units: int, held_out: Examples | np.ndarray | None) -> LinearFit:
    """Logistic regression by L-BFGS, along a path of ever weaker penalties, until the held-out loss stops falling.

    `held_out` is other examples, or a fold number for each training example, or None to take a usual penalty.
    """
    centre = train.features.mean(0)
    inputs = train.features - centre
    scale = inputs.square().mean().sqrt().clamp(min=1e-8)
    inputs /= scale
    targets = loss.soft_targets(train.targets)
    terms = train.targets[0].size  # for each image, over which the loss takes its mean
    # The models of all folds, and last the one for all examples, are fitted together by one matrix product.
    fold = torch.from_numpy(held_out) if isinstance(held_out, np.ndarray) else None
    subsets: list[Tensor | slice] = [
        *([] if fold is None else [fold != number for number in range(FOLDS)]),
        slice(None),
    ]
    weights = torch.zeros(len(subsets), units, inputs.shape[1], requires_grad=True)
    biases = torch.zeros(len(subsets), units, requires_grad=True)

    def logits_of(values: Tensor) -> Tensor:
        return nn.functional.linear(values, weights.flatten(0, 1), biases.flatten()).view(len(values), len(subsets), -1)

    def objective(penalty: float) -> Tensor:
        weights.grad = biases.grad = None
        logits = logits_of(inputs).unbind(1)
        misfit = sum(loss(logits[i][rows], targets[rows]) for i, rows in enumerate(subsets)) * terms
        total = misfit + (penalty * weights.square().sum() + 0.01 * biases.square().sum()) / (2 * len(train))
        total.backward()
        return total.detach()

    best_misfit, best = np.inf, None
    for penalty in (10.0,) if held_out is None else _PENALTIES:
        solver = torch.optim.LBFGS(
            [weights, biases], max_iter=40, history_size=10, tolerance_grad=3e-4, line_search_fn="strong_wolfe"
        )
        solver.step(lambda penalty=penalty: objective(penalty))  # type: ignore[misc]
        with torch.no_grad():
            if isinstance(held_out, Examples):
                logits = logits_of((held_out.features - centre) / scale)[:, -1]
                misfit = loss.calibrated(logits, held_out.targets)
            elif fold is not None:
                logits = logits_of(inputs)[torch.arange(len(train)), fold]
                misfit = loss.calibrated(logits, train.targets)
            else:
                logits, misfit = None, 0.0
            if misfit > best_misfit * 0.998:
                break
            weight = weights[-1] / scale
            best_misfit, best = misfit, LinearFit(weight, biases[-1] - weight @ centre, logits)
    assert best
    return best


def fit_discriminant(train: Examples, loss: Loss, val: Examples | None) -> LinearFit:
    """Linear discriminant analysis, for single labels. It needs each class's mean and one covariance for all.

    That covariance is shrunk towards a sphere, by as much as answers `val` best. Of a mean only the direction counts,
    since its length is mostly noise when a class has few images.
    """
    centre, labels = train.features.mean(0), torch.from_numpy(train.targets).long()
    inputs, counts = train.features - centre, torch.from_numpy(loss.task.counts(train.targets)).clamp(min=1e-6).float()
    means = torch.zeros(len(counts), len(centre)).index_add_(0, labels, inputs) / counts[:, None]
    residuals = inputs - means[labels]
    within, sphere = residuals.T @ residuals / len(train), torch.eye(len(centre)) * (inputs.square().mean() + 1e-12)
    judged = val or train
    every = ceil(len(judged) / _ENOUGH_TO_SHRINK)
    features, targets = judged.features[::every], judged.targets[::every]

    def fit(shrinkage: float) -> tuple[float, Tensor, Tensor]:
        weight = torch.linalg.solve(torch.lerp(within, sphere, shrinkage), means.T).T
        weight /= (weight * means).sum(1, keepdim=True).clamp(min=1e-12).sqrt()
        bias = -weight @ centre
        logits, temperature = nn.functional.linear(features, weight, bias), 1.0
        for _ in range(3):  # these outputs may be further from logits than one bounded temperature reaches
            temperature *= loss.fit_temperature(logits / temperature, targets)
        return loss.calibrated(logits / temperature, targets), weight / temperature, bias / temperature

    _, weight, bias = min(map(fit, _SHRINKAGES if val else _SHRINKAGES[2:3]), key=lambda fitted: fitted[0])
    prior = (counts if loss.weights is None else counts * loss.weights.cpu()).log()
    return LinearFit(weight, bias + prior - prior.mean(), None)


def fit_mlp(start: nn.Sequential, train: Examples, loss: Loss, val: Examples | None) -> nn.Sequential:
    """A copy of a head with hidden layers, fitted by AdamW. The weight decay is chosen on `val`."""
    best = np.inf, start
    targets, batches = loss.soft_targets(train.targets), max(1, len(train) // 64)
    epochs = max(2, min(10, ceil(2000 / batches)), ceil(100 / batches))
    for decay in _WEIGHT_DECAYS if val else _WEIGHT_DECAYS[:1]:
        head = copy.deepcopy(start).train()
        optimizer = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=decay, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * batches)
        for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(train)).tensor_split(batches)):
            loss(head(train.features[rows]), targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        head.eval()
        with torch.no_grad():
            misfit = loss.calibrated(head(val.features), val.targets) if val else 0.0
        if misfit < best[0]:
            best = misfit, head
    return best[1]
