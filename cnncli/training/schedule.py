"""The learning rate, and the steps that a time budget affords."""

import math
import time
from collections import deque
from statistics import fmean, median

from cnncli.config.schema import Train
from cnncli.runtime.parallel import batched

READ_EVERY_STEPS = 10  # reading the loss makes the host wait for the device
FINISHING_SECONDS = 4.0  # for the export, the report and the exit
_SCORING_COST = 0.45  # of scoring an image, over that of training on it


def learning_rate(train: Train, peak: float, progress: float) -> float:
    """At this share of the schedule: a linear warm-up to the `peak`, and then the decay."""
    if progress < train.warmup:
        return peak * progress / train.warmup
    decayed = (progress - train.warmup) / (1 - train.warmup)
    return (
        peak * {"linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2, "constant": 1.0}[train.schedule]
    )


class Clock:
    """A run's time, and what its budget still affords."""

    def __init__(self, started: float, budget: float | None, spent_before: float = 0.0) -> None:
        self.started, self.budget = started - spent_before, budget
        self.steps: deque[float] = deque(maxlen=5 * READ_EVERY_STEPS)  # the latest steps' seconds
        self.forward_pass = 0.0  # a backbone's seconds for one image, measured under a budget
        self.between_epochs: float | None = None  # these two are estimated from the steps until they are known
        self.final_scoring: float | None = None

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        """Seconds until only the finishing fits."""
        return math.inf if self.budget is None else self.budget - self.spent - FINISHING_SECONDS

    @property
    def usual_step(self) -> float:
        """A step's seconds, or 0 while there are only the first steps, which are slow and would mislead."""
        steps = list(self.steps)
        if len(steps) >= 3 * READ_EVERY_STEPS:  # a GPU's time shows only in the steps that wait for it
            return median(map(fmean, batched(steps[len(steps) % READ_EVERY_STEPS :], READ_EVERY_STEPS)))
        return median(steps) if len(steps) >= 3 else 0.0

    def affordable(self, steps: int, per_epoch: int, val_batches: float, test_batches: float) -> int:
        """How many of the planned `steps` fit the budget, beside validation and the final scoring; at least one."""
        if self.budget is None or not self.steps:
            return steps
        if not (step := self.usual_step):
            return steps if self.left > 0 else min(steps, 3)
        between = self.between_epochs or step * _SCORING_COST * val_batches
        room = self.left - between - (self.final_scoring or step * _SCORING_COST * test_batches)
        return max(1, min(steps, int(room / (step + between / per_epoch))))
