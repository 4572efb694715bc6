"""Figures for a set of predictions. None of them is ever NaN."""

from dataclasses import asdict, dataclass, field
from math import sqrt
from typing import Any

import numpy as np

from cnncli.runtime.task import UNCERTAIN, UNSURE, MultiLabel, Task

_CALIBRATION_BINS = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_RECALLS = (0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ClassScore:
    precision: float
    recall: float
    f1: float
    support: int
    average_precision: float | None  # None without positives


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    count: int


@dataclass(frozen=True)
class Scores:
    """Under multi-label, `accuracy` counts the images that are right in every label."""

    images: int
    accuracy: float
    interval: tuple[float, float]  # Wilson's, at 95%, for the accuracy
    baseline: float  # the accuracy of always giving the commonest answer
    balanced_accuracy: float
    macro_f1: float
    calibration_error: float
    per_class: dict[str, ClassScore]
    confusion: list[list[int]] | None = None  # a row for each true class; single-label only
    map: float | None = None  # multi-label only
    unsure: int = 0
    reliability: list[Bin] = field(default_factory=list)

    def headline(self) -> str:
        low, high = self.interval
        accuracy = f"{self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}; majority baseline {self.baseline:.1%})"
        if self.map is not None:
            return f"mAP {self.map:.3f}; every label right in {accuracy}"
        is_skewed = abs(self.balanced_accuracy - self.accuracy) > 0.02
        return f"accuracy {accuracy}" + (f", balanced accuracy {self.balanced_accuracy:.1%}" if is_skewed else "")

    @property
    def main(self) -> float:
        """The one figure to compare models by: mAP, or else accuracy."""
        return self.accuracy if self.map is None else self.map

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def score(probabilities: np.ndarray, targets: np.ndarray, task: Task, decisions: np.ndarray | None = None) -> Scores:
    """By default the `decisions` follow from the `probabilities` by the task's plain rules."""
    classes, count = task.classes, len(targets)
    decisions = task.decide(probabilities, task.rules()) if decisions is None else decisions
    known = np.broadcast_to((targets != UNCERTAIN).reshape(count, -1), probabilities.shape)
    truth, said = task.multi_hot(targets), task.multi_hot(decisions) & known
    hits, support, claimed = (truth & said).sum(axis=0), truth.sum(axis=0), said.sum(axis=0)
    recall, f1 = hits / support.clip(1), 2 * hits / (support + claimed).clip(1)
    precisions = [average_precision(probabilities[known[:, c], c], truth[known[:, c], c]) for c in range(len(classes))]
    columns = zip(classes, hits / claimed.clip(1), recall, f1, support, precisions, strict=True)
    accuracy = float((truth == said).all(axis=1).mean())
    extra: dict[str, Any]
    if isinstance(task, MultiLabel):
        reliability = _reliability(probabilities[known], truth[known])
        extra = {"map": _mean([value for value in precisions if value is not None])}
    else:
        reliability = _reliability(probabilities.max(axis=1), probabilities.argmax(axis=1) == targets)
        sure = decisions != UNSURE
        pairs = np.bincount(targets[sure] * len(classes) + decisions[sure], minlength=len(classes) ** 2)
        extra = {"confusion": pairs.reshape(len(classes), -1).tolist(), "unsure": int((~sure).sum())}
    gaps = sum(abs(b.accuracy - b.confidence) * b.count for b in reliability)
    return Scores(
        images=count,
        accuracy=accuracy,
        interval=wilson_interval(accuracy, count),
        baseline=int(np.unique(targets, axis=0, return_counts=True)[1].max()) / count,
        balanced_accuracy=_mean(recall[support > 0]),
        macro_f1=_mean(f1[support + claimed > 0]),
        calibration_error=gaps / sum(b.count for b in reliability),
        per_class={c: ClassScore(float(p), float(r), float(f), int(n), ap) for c, p, r, f, n, ap in columns},
        reliability=reliability,
        **extra,
    )


def most_confused(counts: list[list[int]], classes: list[str]) -> list[tuple[str, str, int]]:
    """The 20 commonest errors in a confusion matrix: the true class, the answer, and how often."""
    errors = np.array(counts) * ~np.eye(len(classes), dtype=bool)
    worst = zip(*np.unravel_index(np.argsort(-errors, axis=None, kind="stable")[:20], errors.shape), strict=True)
    return [(classes[true], classes[said], int(errors[true, said])) for true, said in worst if errors[true, said]]


def wilson_interval(share: float, count: int, z: float = 1.959964) -> tuple[float, float]:
    centre = (share + z * z / (2 * count)) / (1 + z * z / count)
    reach = z * sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / (1 + z * z / count)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def average_precision(probability: np.ndarray, positive: np.ndarray) -> float | None:
    if not positive.any():
        return None
    _, precision, recall = _curve(probability, positive)
    return float(np.diff(recall, prepend=0) @ precision)


def by_threshold(probability: np.ndarray, positive: np.ndarray) -> list[dict[str, float]]:
    """One class's precision and recall at round thresholds, and at the highest that catch 90, 95 and 99%."""
    if not positive.any():
        return []
    cuts, _, recall = _curve(probability, positive)
    # Rounded down, so that the printed figure can be typed in and still catches as many.
    catching = [np.floor(cuts[np.argmax(recall >= wanted)] * 1e4) / 1e4 for wanted in _RECALLS]
    rows = []
    for threshold in sorted({*_THRESHOLDS, *(round(float(cut), 4) for cut in catching)}):
        said = probability >= threshold
        hits = int((said & positive).sum())
        precision, caught = hits / max(1, int(said.sum())), hits / int(positive.sum())
        rows.append({"threshold": threshold, "precision": precision, "recall": caught})
    return rows


def _curve(probability: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct threshold, from high to low, with its precision and recall."""
    order = np.argsort(-probability)
    ranked, hits = probability[order], np.cumsum(positive[order])
    last = np.flatnonzero(np.diff(ranked, append=-1))
    return ranked[last], hits[last] / (last + 1), hits[last] / hits[-1]


def _reliability(confidence: np.ndarray, right: np.ndarray) -> list[Bin]:
    number = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    members = (number == index for index in np.unique(number))
    return [Bin(float(confidence[m].mean()), float(right[m].mean()), int(m.sum())) for m in members]


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else 0.0
