"""The torch half of each task: its loss, and the way from logits to calibrated probabilities."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnncli.runtime.task import UNCERTAIN, MultiLabel, SingleLabel, Task

_TEMPERATURES = 0.2, 5.0
_CALIBRATION_IMAGES, _CALIBRATION_LOGITS = 5000, 5_000_000  # at most: one number needs few, and each is tried 27 times
_FOCAL_GAMMA = 2
_PART = 1024
_TEACHERS_SHARE = 0.8  # of a student's loss; the labels have the rest

SOFTENING = 3.0  # divides a teacher's and its student's logits, so that the unlikely classes count too


@dataclass(frozen=True)
class Loss(ABC):
    task: Task
    smoothing: float = 0.0
    focal: bool = False
    weights: Tensor | None = None  # for each class; under multi-label, for each label's positives

    @abstractmethod
    def __call__(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        """The mean loss of a batch."""

    @abstractmethod
    def soft_targets(self, targets: np.ndarray) -> Tensor:
        """The task's targets as floats shaped (images, classes), which mixup and cutmix can blend."""

    @abstractmethod
    def probabilities(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Shaped (images, classes)."""

    @abstractmethod
    def hits(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        """How many images are answered right."""

    @abstractmethod
    def balanced(self, targets: np.ndarray) -> "Loss":
        """This loss, with the weights under which every class in these targets counts equally."""

    def class_logits(self, logits: Tensor) -> Tensor:
        """A logit for each class. One logistic unit z is a softmax over (0, z), with the very same loss."""
        logits = logits.float()
        return logits if logits.shape[1] == len(self.task.classes) else torch.cat([torch.zeros_like(logits), logits], 1)

    def distilled(self, on_labels: Tensor, logits: Tensor, softened: Tensor) -> Tensor:
        """A student's loss `on_labels`, mixed with that of its `logits` on the teacher's `softened` answers."""
        # Class weights would turn the little that every softened answer gives to a rare class into a bias.
        on_answers = type(self)(self.task)(logits.float() / SOFTENING, softened)
        return torch.lerp(
            on_labels, SOFTENING**2 * on_answers, _TEACHERS_SHARE
        )  # the square restores the gradient's size

    def to(self, device: torch.device) -> "Loss":
        return self if self.weights is None else replace(self, weights=self.weights.to(device))

    def fit_temperature(self, logits: Tensor, targets: np.ndarray) -> float:
        """The bounded divisor of the logits that makes these held-out images likeliest."""
        every = ceil(max(len(targets) / _CALIBRATION_IMAGES, logits.numel() / _CALIBRATION_LOGITS))
        logits, soft_targets = logits[::every], self.soft_targets(targets[::every])
        # As in Platt scaling, n right answers show a certainty of (n + 1) / (n + 2), not of 1.
        smoothed = type(self)(self.task, smoothing=1 / (len(soft_targets) + 2))
        low, high = _TEMPERATURES
        for _ in range(3):  # the loss has one minimum, so each grid can close in on it
            grid = np.geomspace(low, high, 9)
            best = int(np.argmin([float(smoothed(logits / value, soft_targets)) for value in grid]))
            low, high = grid[max(best - 1, 0)], grid[min(best + 1, 8)]
        return round(float(grid[best]), 4)

    def calibrated(self, logits: Tensor, targets: np.ndarray) -> float:
        """The plain loss at the best temperature. It ranks models by their answers, not by their confidence."""
        plain = type(self)(self.task)
        return plain.mean(logits, targets, plain.fit_temperature(logits, targets))

    def mean(self, logits: Tensor, targets: np.ndarray, temperature: float = 1.0) -> float:
        """The loss over any number of images, a few at a time to spare memory."""
        parts = zip(logits.split(_PART), np.split(targets, range(_PART, len(targets), _PART)), strict=True)
        sums = [self(part / temperature, self.soft_targets(truth)) * len(truth) for part, truth in parts]
        return float(torch.stack(sums).sum()) / len(targets)


class CrossEntropy(Loss):
    def __call__(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        logits = self.class_logits(logits)
        if self.focal:
            smoothed, logs = (
                soft_targets * (1 - self.smoothing) + self.smoothing / logits.shape[1],
                logits.log_softmax(1),
            )
            terms = -smoothed * (1 - logs.exp()) ** _FOCAL_GAMMA * logs
            return (terms if self.weights is None else terms * self.weights).sum(1).mean()
        return functional.cross_entropy(logits, soft_targets, self.weights, label_smoothing=self.smoothing)

    def soft_targets(self, targets: np.ndarray) -> Tensor:
        return torch.from_numpy(self.task.multi_hot(targets)).float()

    def probabilities(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        return (self.class_logits(logits) / temperature).softmax(1)

    def hits(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        return soft_targets.gather(1, self.class_logits(logits).argmax(1, keepdim=True)).sum()

    def balanced(self, targets: np.ndarray) -> Loss:
        counts = self.task.counts(targets).clip(1)
        return replace(self, weights=torch.from_numpy(len(targets) / (len(counts) * counts)).float())


class BinaryCrossEntropy(Loss):
    """An uncertain label is NaN in the soft targets, so that it stays uncertain in a blend of two images."""

    def __call__(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        smoothed = soft_targets.nan_to_num() * (1 - self.smoothing) + self.smoothing / 2
        terms = functional.binary_cross_entropy_with_logits(
            logits.float(), smoothed, reduction="none", pos_weight=self.weights
        )
        if self.focal:
            terms = terms * torch.lerp(logits.float().sigmoid(), (-logits.float()).sigmoid(), smoothed) ** _FOCAL_GAMMA
        return (terms * ~soft_targets.isnan()).mean()

    def soft_targets(self, targets: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(targets == UNCERTAIN, np.nan, targets)).float()

    def probabilities(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        return (logits.float() / temperature).sigmoid()

    def hits(self, logits: Tensor, soft_targets: Tensor) -> Tensor:
        return (((logits > 0) == (soft_targets > 0.5)) | soft_targets.isnan()).all(1).sum()

    def balanced(self, targets: np.ndarray) -> Loss:
        negatives = (targets == 0).sum(axis=0)
        return replace(self, weights=torch.from_numpy(negatives.clip(1) / self.task.counts(targets).clip(1)).float())


_LOSSES: dict[type[Task], type[Loss]] = {SingleLabel: CrossEntropy, MultiLabel: BinaryCrossEntropy}


def loss_for(task: Task, smoothing: float = 0.0, focal: bool = False) -> Loss:
    return _LOSSES[type(task)](task, smoothing, focal)
