"""Fitting a head on fixed features, with its regularisation chosen on images that it was not fitted on."""

import copy
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.nn.objective import Objective

FOLDS = 5

_PENALTIES = (1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1)  # on the squared weights, against the summed loss
_WEIGHT_DECAYS = (0.01, 1.0, 5.0)


@dataclass(frozen=True)
class Examples:
    features: Tensor
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


def fit_linear(
    layer: nn.Linear, objective: Objective, train: Examples, judge: Examples | np.ndarray | None
) -> Tensor | None:
    """Logistic regression by L-BFGS, along a path of ever weaker penalties, until it stops paying.

    `judge` is held-out examples, or a fold number for each training example, or None to take a usual penalty.
    Returns the logits that chose the penalty: for the held-out examples, or for each from outside its fold.
    """
    centre = train.features.mean(0)
    inputs = train.features - centre
    scale = inputs.square().mean().sqrt().clamp(min=1e-8)
    inputs /= scale
    targets = objective.targets(train.labels)
    # One problem holds a model for every fold, and last the one for all examples: one product serves them all.
    fold = torch.from_numpy(judge) if isinstance(judge, np.ndarray) else None
    subsets: list[Tensor | slice] = [
        *([] if fold is None else [fold != number for number in range(FOLDS)]),
        slice(None),
    ]
    weights = torch.zeros(len(subsets), layer.out_features, inputs.shape[1], requires_grad=True)
    biases = torch.zeros(len(subsets), layer.out_features, requires_grad=True)

    def logits_of(values: Tensor) -> Tensor:
        return nn.functional.linear(values, weights.flatten(0, 1), biases.flatten()).view(len(values), len(subsets), -1)

    def loss(penalty: float) -> Tensor:
        weights.grad = biases.grad = None
        logits, labels = logits_of(inputs).unbind(1), objective.classes if objective.multi_label else 1
        misfit = sum(objective.loss(logits[i][rows], targets[rows]) for i, rows in enumerate(subsets)) * labels
        total = misfit + (penalty * weights.square().sum() + 0.01 * biases.square().sum()) / (2 * len(train))
        total.backward()
        return total.detach()

    best_misfit, best_logits = np.inf, None
    for penalty in (10.0,) if judge is None else _PENALTIES:
        solver = torch.optim.LBFGS(
            [weights, biases], max_iter=40, history_size=10, tolerance_grad=3e-4, line_search_fn="strong_wolfe"
        )
        solver.step(lambda penalty=penalty: loss(penalty))  # type: ignore[misc]
        with torch.no_grad():
            if isinstance(judge, Examples):
                logits = logits_of((judge.features - centre) / scale)[:, -1]
                misfit = objective.calibrated_loss(logits, judge.labels)
            elif fold is not None:
                logits = logits_of(inputs)[torch.arange(len(train)), fold]
                misfit = objective.calibrated_loss(logits, train.labels)
            else:
                logits, misfit = None, 0.0
            if misfit > best_misfit * 0.998:
                break
            best_misfit, best_logits = misfit, logits
            layer.weight.copy_(weights[-1] / scale)
            layer.bias.copy_(biases[-1] - weights[-1] / scale @ centre)
    return best_logits


def fit_layers(head: nn.Module, objective: Objective, train: Examples, val: Examples | None) -> None:
    """A head with hidden layers, by AdamW; the weight decay is chosen on `val`."""
    first = copy.deepcopy(head.state_dict())
    best = np.inf, first
    targets, batches = objective.targets(train.labels), max(1, len(train) // 64)
    epochs = max(2, min(10, ceil(2000 / batches)), ceil(100 / batches))
    for decay in _WEIGHT_DECAYS if val else _WEIGHT_DECAYS[:1]:
        head.load_state_dict(first)
        head.train()
        optimizer = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=decay, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * batches)
        for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(train)).tensor_split(batches)):
            objective.loss(head(train.features[rows]), targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        head.eval()
        with torch.no_grad():
            misfit = objective.calibrated_loss(head(val.features), val.labels) if val else 0.0
        if misfit < best[0]:
            best = misfit, copy.deepcopy(head.state_dict())
    head.load_state_dict(best[1])
