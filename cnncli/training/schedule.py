"""Where a run stands, how many steps it has left, and the learning rate that follows."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from cnncli.config.schema import Train
from cnncli.runtime.parallel import batched

READ_EVERY_STEPS = 10  # reading the loss makes the host wait for the device
FINISHING_SECONDS = 4.0  # export, report and leaving
_SCORING_COST = 0.45  # of an image, beside training on it


@dataclass
class Position:
    """With the tensors, this is all that a checkpoint holds."""

    planned: list[float | None]  # the epochs and the time that the schedule was laid out for
    fraction: float = 0.0  # of the schedule
    epoch: int = 0  # epochs done
    batch: int = 0  # batches done in the next
    step: int = 0
    passes: int = 1  # into which a step is split
    seconds: float = 0.0  # spent on this schedule, by all processes before this one
    earlier_seconds: float = 0.0  # spent on the schedules before it
    tally: dict[str, float] = field(default_factory=dict)  # sums over the unfinished epoch
    history: list[dict[str, Any]] = field(default_factory=list)
    best: list[float] | None = None  # the best epoch's merit; larger is better
    best_epoch: int = 0
    waited: int = 0  # epochs since then
    out_of_fold: dict[str, Any] | None = None

    @property
    def is_done(self) -> bool:
        return self.fraction >= 1 and not self.batch

    def advance(self, steps_left: int) -> float:
        """Take one of the steps left, and return the middle of the stretch of schedule that it covers."""
        before = self.fraction
        self.fraction = 1.0 if steps_left <= 1 else before + (1 - before) / steps_left
        self.batch += 1
        self.step += 1
        return (before + self.fraction) / 2

    def replan(self, settings: Train) -> None:
        """Other epochs or another budget start a new warm-up and decay."""
        if self.planned != [settings.epochs, settings.time]:
            self.planned, self.fraction, self.waited = [settings.epochs, settings.time], 0.0, 0
            self.earlier_seconds, self.seconds = self.earlier_seconds + self.seconds, 0.0


def learning_rate(settings: Train, fraction: float) -> float:
    assert settings.lr
    if fraction < settings.warmup:
        return settings.lr * fraction / settings.warmup
    gone = (fraction - settings.warmup) / (1 - settings.warmup)
    shapes = {"linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2, "constant": 1.0}
    return settings.lr * shapes[settings.schedule]


class Clock:
    """A run's time, and what its budget still affords."""

    def __init__(self, started: float, budget: float | None, spent_before: float = 0.0) -> None:
        self.started, self.budget = started - spent_before, budget
        self.steps: deque[float] = deque(maxlen=5 * READ_EVERY_STEPS)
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
        """Its seconds, or 0 while there are only the first steps, which are slow and would mislead."""
        steps = list(self.steps)
        if len(steps) >= 3 * READ_EVERY_STEPS:  # a GPU's time shows only in the steps that wait for it
            return median(map(fmean, batched(steps[len(steps) % READ_EVERY_STEPS :], READ_EVERY_STEPS)))
        return median(steps) if len(steps) >= 3 else 0.0

    def affordable(self, steps: int, per_epoch: int, val_batches: float, test_batches: float) -> int:
        """So many steps, or as many as the budget has room for beside the scoring, but at least one."""
        if self.budget is None or not self.steps:
            return steps
        if not (step := self.usual_step):
            return steps if self.left > 0 else min(steps, 3)
        between = self.between_epochs or step * _SCORING_COST * val_batches
        room = self.left - between - (self.final_scoring or step * _SCORING_COST * test_batches)
        return max(1, min(steps, int(room / (step + between / per_epoch))))
