"""What a model is asked: one label for each image, or any number. This is the NumPy half; nn/losses.py has torch's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from .errors import UserError, suggest
from .prediction import Prediction

UNSURE = -1  # in single-label decisions: no class is likely enough
UNCERTAIN = -1  # in multi-label targets: the data does not say, so neither the loss nor the score counts it

Thresholds = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Rules:
    """How probabilities become labels. `Task.rules` makes them."""

    min_confidence: float
    thresholds: np.ndarray  # for each class; NaN where it has none
    always_answer: bool = False  # give a label even to an unfamiliar image


@dataclass(frozen=True)
class Task(ABC):
    """Targets and decisions have a row for each image, in a form that each task sets."""

    classes: list[str]

    name: ClassVar[str]  # as `data.task` writes it
    measure: ClassVar[str]  # the figure that models are compared by
    fewest_classes: ClassVar[int]

    @abstractmethod
    def encode(self, labels: Sequence[str], uncertain: Sequence[str] = ()) -> int | np.ndarray:
        """One image's target."""

    @abstractmethod
    def multi_hot(self, targets: np.ndarray) -> np.ndarray:
        """Targets or decisions as booleans shaped (images, classes)."""

    @abstractmethod
    def counts(self, targets: np.ndarray) -> np.ndarray:
        """How many of the images show each class."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number for each image. A split keeps the share of each number."""

    @abstractmethod
    def output_units(self, activation: str) -> int:
        """The width of the last layer, for `output: auto`, `softmax` or `sigmoid`."""

    @abstractmethod
    def rules(self, min_confidence: float = 0.0, thresholds: Thresholds = None) -> Rules:
        """The checked rules; `Predictor.predict` describes the arguments."""

    @abstractmethod
    def decide(self, probabilities: np.ndarray, rules: Rules) -> np.ndarray:
        """Decisions for probabilities shaped (images, classes)."""

    @abstractmethod
    def answer(self, path: str | None, probabilities: np.ndarray, rules: Rules) -> Prediction:
        """The decision for one image, in words."""

    def withhold(self, path: str | None, probabilities: np.ndarray) -> Prediction:
        """The answer for an unfamiliar image: that of rules which no class can meet."""
        unreachable = Rules(0.0, np.full(len(self.classes), np.inf))
        return replace(self.answer(path, probabilities, unreachable), unfamiliar=True)

    def parse_thresholds(self, options: Sequence[str]) -> dict[str, float]:
        """From a command line's `CLASS=P` options, and for a task that takes one for all classes, a bare `P`."""
        parsed: dict[str, float] = {}
        for text in sorted(options, key=lambda text: "=" in text):  # named ones overrule a general one
            name, named, value = text.rpartition("=")
            try:
                threshold = float(value)
            except ValueError:
                raise UserError(f"--threshold {text}: expected CLASS=P, such as {self.classes[-1]}=0.3.") from None
            if not named:
                self.rules(thresholds=threshold)  # which refuses it where it does not apply
            parsed |= dict.fromkeys([name] if named else self.classes, threshold)
        return parsed

    def index(self, label: str) -> int:
        if label not in self._indices:
            raise UserError(f"The model has no class {label!r}. {suggest(label, self.classes)}")
        return self._indices[label]

    def names(self, target: np.ndarray) -> list[str]:
        """The classes in one image's target or decision."""
        return [self.classes[index] for index in np.flatnonzero(self.multi_hot(target[None]))]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    def _rules(self, min_confidence: float, thresholds: Mapping[str, float], default: float) -> Rules:
        if not all(0 <= value <= 1 for value in (min_confidence, *thresholds.values())):
            raise UserError("Thresholds and confidences are probabilities, from 0 to 1.")
        by_class = np.full(len(self.classes), default)
        by_class[[self.index(name) for name in thresholds]] = list(thresholds.values())
        return Rules(min_confidence, by_class)


class SingleLabel(Task):
    """Exactly one class for each image. A target or a decision is that class's index."""

    name, measure, fewest_classes = "single", "accuracy", 2

    def encode(self, labels: Sequence[str], uncertain: Sequence[str] = ()) -> int:
        if len(labels) != 1:
            raise UserError(f"It has {len(labels)} labels, but the model gives one to each image.")
        return self.index(labels[0])

    def multi_hot(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(len(self.classes))

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets, minlength=len(self.classes))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def output_units(self, activation: str) -> int:
        if activation == "sigmoid" and len(self.classes) > 2:
            raise UserError(
                f"sigmoid suits two classes or multi-label data, and there are {len(self.classes)} classes. "
                "Use `output: softmax`, or set `data.task: multi`."
            )
        return 1 if activation == "sigmoid" else len(self.classes)

    def rules(self, min_confidence: float = 0.0, thresholds: Thresholds = None) -> Rules:
        if isinstance(thresholds, int | float):
            raise UserError(f"Name the threshold's class, as CLASS=P: {self.classes[-1]}={thresholds}.")
        return self._rules(min_confidence, thresholds or {}, np.nan)

    def decide(self, probabilities: np.ndarray, rules: Rules) -> np.ndarray:
        # A class that reaches its threshold goes before all others, and one that misses it is out.
        rank = probabilities
        if not (is_free := np.isnan(rules.thresholds)).all():
            reached = probabilities >= rules.thresholds
            rank = np.where(reached | is_free, probabilities + 2.0 * reached, -1)
        rows, chosen = np.arange(len(rank)), rank.argmax(axis=1)
        return np.where((rank[rows, chosen] < 0) | (probabilities[rows, chosen] < rules.min_confidence), UNSURE, chosen)

    def answer(self, path: str | None, probabilities: np.ndarray, rules: Rules) -> Prediction:
        by_name = dict(zip(self.classes, probabilities.tolist(), strict=True))
        decision = self.decide(probabilities[None], rules)[0]
        if decision == UNSURE:
            return Prediction(path, confidence=max(by_name.values()), probabilities=by_name)
        return Prediction(path, self.classes[decision], by_name[self.classes[decision]], probabilities=by_name)


class MultiLabel(Task):
    """Any number of labels for each image. A target holds 1, 0 or UNCERTAIN for each, and a decision a boolean."""

    name, measure, fewest_classes = "multi", "mAP", 1

    def encode(self, labels: Sequence[str], uncertain: Sequence[str] = ()) -> np.ndarray:
        target = np.zeros(len(self.classes), np.int8)
        target[[self.index(label) for label in uncertain if label in self._indices]] = UNCERTAIN
        target[[self.index(label) for label in labels]] = 1
        return target

    def multi_hot(self, targets: np.ndarray) -> np.ndarray:
        return targets > 0

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return self.multi_hot(targets).sum(axis=0)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """An image counts as its rarest label, and those with none form a stratum of their own."""
        present = self.multi_hot(targets)
        rarest = np.where(present, self.counts(targets), len(targets) + 1).argmin(axis=1)
        return np.where(present.any(axis=1), rarest, len(self.classes))

    def output_units(self, activation: str) -> int:
        if activation == "softmax":
            raise UserError("softmax picks one class, but the data is multi-label. Use `output: sigmoid`.")
        return len(self.classes)

    def rules(self, min_confidence: float = 0.0, thresholds: Thresholds = None) -> Rules:
        if min_confidence:
            raise UserError("A multi-label model has no one confidence. Set a threshold instead.")
        if isinstance(thresholds, int | float):
            thresholds = dict.fromkeys(self.classes, thresholds)
        return self._rules(0.0, thresholds or {}, 0.5)

    def decide(self, probabilities: np.ndarray, rules: Rules) -> np.ndarray:
        return probabilities >= rules.thresholds

    def answer(self, path: str | None, probabilities: np.ndarray, rules: Rules) -> Prediction:
        by_name = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return Prediction(path, labels=self.names(self.decide(probabilities, rules)), probabilities=by_name)


def make_task(classes: list[str], multi_label: bool) -> Task:
    return (MultiLabel if multi_label else SingleLabel)(classes)
