"""All that differs between softmax, one logistic unit and multi-label: targets, loss and probabilities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_TEMPERATURES = 0.2, 5.0
_CALIBRATION_IMAGES = 5000


@dataclass(frozen=True)
class Objective:
    classes: int
    multi_label: bool
    smoothing: float = 0.0
    weights: Tensor | None = None  # for each class; under multi-label, for each label's positives

    def targets(self, labels: np.ndarray) -> Tensor:
        """(images, classes) in 0..1, which is a form that mixing can blend."""
        given = torch.from_numpy(labels)
        return (given if self.multi_label else functional.one_hot(given, self.classes)).float()

    def scores(self, logits: Tensor) -> Tensor:
        """A logit for each class. One logistic unit z is a softmax over (0, z), with the very same loss."""
        return logits if logits.shape[1] == self.classes else torch.cat([torch.zeros_like(logits), logits], 1)

    def probabilities(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        scores = self.scores(logits.float()) / temperature
        return scores.sigmoid() if self.multi_label else scores.softmax(1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        scores = self.scores(logits.float())
        if self.multi_label:
            smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
            return functional.binary_cross_entropy_with_logits(scores, smoothed, pos_weight=self.weights)
        return functional.cross_entropy(scores, targets, self.weights, label_smoothing=self.smoothing)

    def hits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """How many images are right; under multi-label, in every label."""
        scores = self.scores(logits)
        if self.multi_label:
            return ((scores > 0) == (targets > 0.5)).all(1).sum()
        return targets.gather(1, scores.argmax(1, keepdim=True)).sum()

    def balanced(self, counts: np.ndarray, images: int) -> Tensor:
        """The weights under which every class counts equally."""
        counts = counts.clip(1)
        weights = (images - counts).clip(1) / counts if self.multi_label else images / (len(counts) * counts)
        return torch.from_numpy(weights).float()

    def fit_temperature(self, logits: Tensor, labels: np.ndarray) -> float:
        """The bounded divisor of the logits that makes held-out images likeliest."""
        every = -(-len(labels) // _CALIBRATION_IMAGES)
        logits, targets = logits[::every], self.targets(labels[::every])
        # As in Platt scaling, n right answers show a certainty of (n + 1) / (n + 2), not of 1.
        doubting = Objective(self.classes, self.multi_label, smoothing=1 / (len(targets) + 2))
        low, high = _TEMPERATURES
        for _ in range(3):  # the loss has one minimum, so each grid can close in on it
            grid = np.geomspace(low, high, 9)
            best = int(np.argmin([float(doubting.loss(logits / value, targets)) for value in grid]))
            low, high = grid[max(best - 1, 0)], grid[min(best + 1, 8)]
        return round(float(grid[best]), 4)

    def calibrated_loss(self, logits: Tensor, labels: np.ndarray) -> float:
        """The plain loss once the temperature has set the logits' scale, so that only their quality counts."""
        plain = Objective(self.classes, self.multi_label)
        return float(plain.loss(logits / plain.fit_temperature(logits, labels), plain.targets(labels)))
