"""From probabilities to answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .card import Card
from .errors import UserError, suggest

UNSURE = -1
Thresholds = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    A single-label model fills `label` (None when unsure) and `confidence`; a multi-label one fills `labels`.
    An unreadable image has only `path` and `error`.
    """

    path: str | None
    label: str | None = None
    confidence: float | None = None
    labels: list[str] | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    def top(self, count: int | None) -> dict[str, float]:
        """The likeliest classes, likeliest first."""
        return dict(sorted(self.probabilities.items(), key=lambda item: -item[1])[:count])

    def to_json(self, top: int | None = None) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        answer: dict[str, Any] = {"label": self.label, "confidence": self.confidence}
        if self.labels is not None:
            answer = {"labels": self.labels}
        return {"path": self.path, **answer, "probabilities": self.top(top) if top else self.probabilities}


class Decider:
    """The rule that picks labels. By default: the likeliest class, or every label from 0.5 up."""

    def __init__(self, card: Card, min_confidence: float = 0.0, thresholds: Thresholds = None) -> None:
        self.classes, self.multi_label, self.min_confidence = card.classes, card.multi_label, min_confidence
        if card.multi_label and min_confidence:
            raise UserError("A multi-label model has no one confidence. Set a threshold instead.")
        if isinstance(thresholds, int | float):
            if not card.multi_label:
                raise UserError(f"Name the threshold's class, as in {card.classes[-1]}={thresholds}.")
            thresholds = dict.fromkeys(card.classes, thresholds)
        thresholds = thresholds or {}
        for name in thresholds:
            if name not in card.classes:
                raise UserError(f"The model has no class {name!r}. {suggest(name, card.classes)}")
        if not all(0 <= value <= 1 for value in (min_confidence, *thresholds.values())):
            raise UserError("Thresholds and confidences are probabilities, from 0 to 1.")
        default = 0.5 if card.multi_label else np.nan
        self.thresholds = np.array([thresholds.get(name, default) for name in card.classes])

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """A class index (or UNSURE) for each row; for multi-label, a row of booleans."""
        reached = probabilities >= self.thresholds
        if self.multi_label:
            return reached
        # A class that reaches its threshold goes before all others, and one that misses it is out.
        rank = np.where(reached | np.isnan(self.thresholds), probabilities + 2.0 * reached, -1)
        chosen = rank.argmax(axis=1)
        confidence = probabilities[np.arange(len(chosen)), chosen]
        return np.where((rank.max(axis=1) < 0) | (confidence < self.min_confidence), UNSURE, chosen)

    def answer(self, path: str | None, probabilities: np.ndarray) -> Prediction:
        by_name = dict(zip(self.classes, probabilities.tolist(), strict=True))
        decision = self.decide(probabilities[None])[0]
        if self.multi_label:
            labels = [self.classes[index] for index in np.flatnonzero(decision)]
            return Prediction(path, labels=labels, probabilities=by_name)
        if decision == UNSURE:
            return Prediction(path, confidence=max(by_name.values()), probabilities=by_name)
        label = self.classes[decision]
        return Prediction(path, label, by_name[label], probabilities=by_name)
