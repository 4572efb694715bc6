"""The answer for one image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    A single-label model fills `label` (None when unsure) and `confidence`; a multi-label one fills `labels`.
    An `unfamiliar` image, which is unlike any that the model was trained on, gets probabilities but no label.
    An unreadable image has only `path` and `error`.
    """

    path: str | None
    label: str | None = None
    confidence: float | None = None
    labels: list[str] | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    unfamiliar: bool = False
    embedding: np.ndarray | None = field(default=None, compare=False, repr=False)  # only if it was asked for

    def top(self, count: int | None) -> dict[str, float]:
        """The `count` likeliest classes (with None, all), likeliest first."""
        return dict(sorted(self.probabilities.items(), key=lambda item: -item[1])[:count])

    def to_json(self, top: int | None = None) -> dict[str, Any]:
        """As `cnn predict --format json` prints it, with the `top` likeliest classes or else all."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        answer: dict[str, Any] = {"label": self.label, "confidence": self.confidence}
        if self.labels is not None:
            answer = {"labels": self.labels}
        return {
            "path": self.path,
            **answer,
            "unfamiliar": self.unfamiliar,
            "probabilities": self.top(top) if top else self.probabilities,
        }
