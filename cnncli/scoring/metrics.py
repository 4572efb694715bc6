"""Figures for a set of predictions. None of them is ever NaN."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from cnncli.runtime.task import UNCERTAIN, UNSURE, MultiLabel, Task
from cnncli.scoring.intervals import Figure, Grouping, Interval, Mean, share
from cnncli.scoring.ranking import Ranking

_CALIBRATION_BINS = 10
_MOST_CLASSES_IN_A_MATRIX = 500  # it grows with their square
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_RECALLS = (0.9, 0.95, 0.99)
_WANTED_ACCURACIES, _CONFIDENCES = (0.95, 0.99), np.append(np.arange(100) / 100, [0.995, 0.999])


@dataclass(frozen=True)
class ClassScore:
    """One class against the rest. A figure with no images to rest on is None; precision and recall are 0."""

    precision: float
    recall: float
    f1: float
    support: int
    answered: int  # how often it was the answer
    average_precision: float | None
    sensitivity: float | None  # recall, by its name in medicine
    specificity: float | None
    auc: float | None
    precision_interval: Interval | None
    average_precision_interval: Interval | None
    sensitivity_interval: Interval | None
    specificity_interval: Interval | None
    auc_interval: Interval | None


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    count: int


@dataclass(frozen=True)
class MinConfidence:
    accuracy: float  # of the answers that are still given
    min_confidence: float
    unsure: float  # the share of the images that get none


@dataclass(frozen=True)
class Scores:
    """Under multi-label, `accuracy` counts the images that are right in every label. Intervals are at 95%."""

    images: int
    groups: int
    accuracy: float
    interval: Interval
    baseline: float  # the accuracy of always giving the commonest answer
    balanced_accuracy: float
    balanced_accuracy_interval: Interval
    macro_f1: float
    calibration_error: float
    per_class: dict[str, ClassScore]
    auc: float | None  # the mean over the classes
    auc_interval: Interval | None
    confusion: list[list[int]] | None = None  # a row for each true class; single-label, up to 500 classes
    confused: list[tuple[str, str, int]] | None = None  # its errors, commonest first: true class, answer, images
    map: float | None = None  # these three are multi-label only
    map_interval: Interval | None = None
    map_baseline: float | None = None  # the mAP of answers that ignore the image
    unsure: int = 0
    reliability: list[Bin] = field(default_factory=list)

    def headline(self) -> str:
        accuracy = f"{self.accuracy:.1%} (95% interval {span(self.interval)}; majority baseline {self.baseline:.1%})"
        if self.map is not None:
            low, high = self.main_interval
            return f"mAP {self.map:.3f} (95% interval {low:.3f} to {high:.3f}); every label right in {accuracy}"
        is_skewed = abs(self.balanced_accuracy - self.accuracy) > 0.02
        return f"accuracy {accuracy}" + (f", balanced accuracy {self.balanced_accuracy:.1%}" if is_skewed else "")

    @property
    def main(self) -> float:
        """The one figure to compare models by: mAP, or else accuracy."""
        return self.accuracy if self.map is None else self.map

    @property
    def main_interval(self) -> Interval:
        return self.map_interval or self.interval

    @property
    def main_baseline(self) -> float:
        return self.baseline if self.map_baseline is None else self.map_baseline

    def to_json(self) -> dict[str, Any]:
        figures = vars(self) | {
            "per_class": {name: dict(vars(figures)) for name, figures in self.per_class.items()},
            "reliability": [asdict(part) for part in self.reliability],
        }
        return {key: value for key, value in figures.items() if value is not None or key.startswith("auc")}


def score(
    probabilities: np.ndarray,
    targets: np.ndarray,
    task: Task,
    decisions: np.ndarray | None = None,
    group_id: np.ndarray | None = None,
) -> Scores:
    """All the figures for some answers.

    Args:
        probabilities: shaped (images, classes).
        targets: the true labels, as the task encodes them.
        task: the model's.
        decisions: by default they follow from the probabilities by the task's plain rules.
        group_id: equal for related images. By default none are.
    """
    classes, count = task.classes, len(targets)
    grouping = Grouping(np.arange(count) if group_id is None else group_id)
    decisions = task.decide(probabilities, task.rules()) if decisions is None else decisions
    known = known_labels(targets, probabilities.shape)
    truth, said = task.multi_hot(targets), task.multi_hot(decisions) & known
    is_right, means = (truth == said).all(axis=1), _Means(Mean(), Mean(), Mean())
    columns = zip(_columns(probabilities), _columns(truth), _columns(known), _columns(said), strict=True)
    per_class = {name: _class_score(*column, grouping, means) for name, column in zip(classes, columns, strict=True)}
    accuracy, auc = share(is_right, grouping), means.auc.figure(grouping)
    extra: dict[str, Any]
    if isinstance(task, MultiLabel):
        reliability, balanced = _reliability(probabilities[known], truth[known]), means.recall.figure(grouping)
        mean_precision, present = means.average_precision.figure(grouping), truth.any(axis=0)
        extra = {
            "map": mean_precision.value if mean_precision else 0.0,
            "map_interval": mean_precision.interval if mean_precision else (0.0, 1.0),
            "map_baseline": _mean(truth.sum(axis=0)[present] / known.sum(axis=0)[present]),
        }
    else:
        reliability = _reliability(probabilities.max(axis=1), probabilities.argmax(axis=1) == targets)
        balanced, sure = share(is_right, grouping, 1 / np.bincount(targets)[targets]), decisions != UNSURE
        extra = _confusion(targets[sure], decisions[sure], classes) | {"unsure": int((~sure).sum())}
        if len(classes) == 2 and auc:  # the two curves mirror each other, and are not two measurements
            auc = Ranking(probabilities[:, 1], truth[:, 1], truth[:, 0], grouping).auc()
    gaps = sum(abs(b.accuracy - b.confidence) * b.count for b in reliability)
    return Scores(
        images=count,
        groups=grouping.count,
        accuracy=accuracy.value,
        interval=accuracy.interval,
        baseline=int(np.unique(targets, axis=0, return_counts=True)[1].max()) / count,
        balanced_accuracy=_mean([c.recall for c in per_class.values() if c.support]),
        balanced_accuracy_interval=balanced.interval if balanced else (0.0, 1.0),
        macro_f1=_mean([c.f1 for c in per_class.values() if c.support + c.answered]),
        calibration_error=gaps / max(1, sum(b.count for b in reliability)),
        per_class=per_class,
        auc=auc.value if auc else None,
        auc_interval=auc.interval if auc else None,
        reliability=reliability,
        **extra,
    )


def main_figure(probabilities: np.ndarray, targets: np.ndarray, task: Task, grouping: Grouping) -> Figure:
    """Accuracy, or mAP, in the form that a paired difference takes. The arguments are those of `score`."""
    if isinstance(task, MultiLabel):
        mean = Mean()
        for probability, marks in zip(_columns(probabilities), _columns(targets), strict=True):
            if (marks > 0).any():
                mean.add(Ranking(probability, marks > 0, marks == 0, grouping).average_precision())
        return mean.figure(grouping) or share(np.zeros(len(targets), bool), grouping)
    return share(are_right(task.decide(probabilities, task.rules()), targets), grouping)


def epoch_figures(probabilities: np.ndarray, targets: np.ndarray, task: Task) -> dict[str, float]:
    """The figures of `score` that a training curve shows, without the cost of the others."""
    is_right = are_right(task.decide(probabilities, task.rules()), targets)
    if isinstance(task, MultiLabel):
        mean_precision = main_figure(probabilities, targets, task, Grouping(np.arange(len(targets))))
        return {"accuracy": _mean(is_right), "map": mean_precision.value}
    support, hits = np.bincount(targets), np.bincount(targets, is_right)
    return {"accuracy": _mean(is_right), "balanced_accuracy": _mean(hits[support > 0] / support[support > 0])}


def are_right(decisions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Which of the `decisions` match their `targets`, in every label that is certain."""
    return ((decisions == targets) | (targets == UNCERTAIN)).reshape(len(targets), -1).all(axis=1)


def known_labels(targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of this `shape` (images, classes) without the labels that the `targets` leave uncertain."""
    return np.broadcast_to((targets != UNCERTAIN).reshape(len(targets), -1), shape)


def rarer_class(scores: Scores) -> str:
    """Of two classes, the one that is usually to be caught."""
    return min(reversed(scores.per_class), key=lambda name: scores.per_class[name].support)


def min_confidences(probabilities: np.ndarray, targets: np.ndarray) -> list[MinConfidence]:
    """The least confidences from which 95% and 99% of these single-label answers are right, where any is."""
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == targets
    answered, right = (
        len(values) - np.searchsorted(np.sort(values), _CONFIDENCES.astype(values.dtype))
        for values in (confidence, confidence[is_right])
    )
    found = []
    for accuracy in _WANTED_ACCURACIES:
        # Fewer answers than would hold two mistakes cannot show that mistakes are this rare.
        reached = np.flatnonzero((right >= accuracy * answered) & (answered >= round(2 / (1 - accuracy))))
        if len(reached):
            found.append(
                MinConfidence(accuracy, float(_CONFIDENCES[reached[0]]), 1 - answered[reached[0]] / len(targets))
            )
    return found


def with_interval(value: float | None, interval: Interval | None) -> str:
    return f"{value:.1%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})" if interval else "-"


def span(interval: Interval) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


@dataclass(frozen=True)
class _Means:
    recall: Mean
    average_precision: Mean
    auc: Mean


def _class_score(
    probability: np.ndarray,
    positive: np.ndarray,
    known: np.ndarray,
    said: np.ndarray,
    grouping: Grouping,
    means: _Means,
) -> ClassScore:
    """One class's figures, which are also added to the `means`."""
    negative = known & ~positive
    hits, support, answered = (int(np.count_nonzero(mask)) for mask in (positive & said, positive, said))
    precision = share(positive[said], Grouping(grouping.index[said])) if answered else None
    specificity = share(~said, grouping, negative) if negative.any() else None
    recall = average_precision = auc = None
    if support:
        ranking = Ranking(probability, positive, negative, grouping)
        means.recall.add(recall := share(said, grouping, positive))
        means.average_precision.add(average_precision := ranking.average_precision())
        if auc := ranking.auc():
            means.auc.add(auc)
    figures = {"average_precision": average_precision, "sensitivity": recall, "specificity": specificity, "auc": auc}
    fields: dict[str, Any] = {name: figure and figure.value for name, figure in figures.items()}
    fields |= {f"{name}_interval": f and f.interval for name, f in (figures | {"precision": precision}).items()}
    f1 = 2 * hits / max(1, support + answered)
    return ClassScore(hits / max(1, answered), hits / max(1, support), f1, support, answered, **fields)


def _columns(table: np.ndarray) -> Iterator[np.ndarray]:
    """Each column, copied out a block at a time, since reading down a wide table is slow."""
    for start in range(0, table.shape[1], 32):
        yield from np.ascontiguousarray(table[:, start : start + 32].T)


def _confusion(targets: np.ndarray, decisions: np.ndarray, classes: list[str]) -> dict[str, Any]:
    count, cells = len(classes), targets.astype(np.int64) * len(classes) + decisions
    errors = Counter(np.sort(cells[targets != decisions]).tolist()).most_common()
    figures: dict[str, Any] = {"confused": [(classes[cell // count], classes[cell % count], n) for cell, n in errors]}
    if count <= _MOST_CLASSES_IN_A_MATRIX:
        figures["confusion"] = np.bincount(cells, minlength=count**2).reshape(count, count).tolist()
    return figures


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
