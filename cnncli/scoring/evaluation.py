"""A model's answers on labelled images, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cnncli.data.manifest import Sample, encode
from cnncli.runtime.engine import PROBABILITIES, Outputs
from cnncli.runtime.task import UNCERTAIN, Rules, Task
from cnncli.scoring.metrics import Scores, by_threshold, score
from cnncli.support.text import counted, csv_line

_MOST_CLASSES_BY_THRESHOLD = 50


@dataclass(frozen=True)
class Evaluation:
    """A model's answers on labelled images. `scores` has the figures."""

    split: str
    task: Task
    samples: list[Sample]
    outputs: Outputs  # the model's, with a row for each sample
    seen: np.ndarray  # which images the model was trained on
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable files, and why
    rules: Rules | None = None  # by default the task's plain ones

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def probabilities(self) -> np.ndarray:
        return self.outputs[PROBABILITIES]

    @cached_property
    def paths(self) -> list[str]:
        return [sample.path for sample in self.samples]

    @cached_property
    def labels(self) -> np.ndarray:
        """The true labels, as the task's targets."""
        return encode(self.samples, self.task)

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.task.decide(self.probabilities, self.rules or self.task.rules())

    @cached_property
    def counted_rows(self) -> np.ndarray:
        """The images that the leading score rests on: the unseen ones, if there are any."""
        return np.flatnonzero(self.seen if self.seen.all() else ~self.seen)

    @cached_property
    def scores(self) -> Scores:
        rows = self.counted_rows
        return score(self.probabilities[rows], self.labels[rows], self.task, self.decisions[rows])

    @cached_property
    def including_seen(self) -> Scores | None:
        is_mixed = len(self.counted_rows) < len(self.paths)
        return score(self.probabilities, self.labels, self.task, self.decisions) if is_mixed else None

    def sentences(self) -> list[str]:
        """The score, and whatever qualifies it."""
        images = counted(self.scores.images, "unseen image" if self.including_seen else "image")
        lines = [f"{self.split}, {images}: {self.scores.headline()}"]
        if both := self.including_seen:
            figure = f"{both.accuracy:.1%}" if both.map is None else f"mAP {both.map:.3f}"
            lines.append(f"With the {counted(int(self.seen.sum()), 'image')} identical to a training image: {figure}.")
        elif self.seen.all():
            lines.append("The model was trained on all of these images, so this says little about new ones.")
        if self.scores.unsure:
            answered = self.scores.images - self.scores.unsure
            right = self.scores.accuracy * self.scores.images / max(1, answered)
            lines.append(f"{self.scores.unsure:,} were unsure and count as wrong; {right:.1%} of the rest are right.")
        if self.skipped:
            lines.append(f"Left out {counted(len(self.skipped), 'unreadable image')}.")
        return lines

    def thresholds(self, name: str) -> list[dict[str, float]]:
        column, rows = self.task.index(name), self.counted_rows
        rows = rows[self._known[rows, column]]
        return by_threshold(self.probabilities[rows, column], self.task.multi_hot(self.labels[rows])[:, column])

    def names(self, answer: np.ndarray) -> str:
        """One row of `labels` or `decisions` in words."""
        return ";".join(self.task.names(answer))

    @cached_property
    def _known(self) -> np.ndarray:
        return np.broadcast_to((self.labels != UNCERTAIN).reshape(len(self.labels), -1), self.probabilities.shape)

    def mistakes(self, most: int) -> list[tuple[int, float]]:
        """The rows of the most confident mistakes, each with that confidence."""
        truth, said = self.task.multi_hot(self.labels), self.task.multi_hot(self.decisions)
        sureness = np.where(said, self.probabilities, 1 - self.probabilities)
        wrong = (said != truth) & self._known if self.labels.ndim == 2 else (said & ~truth)
        confidence = np.where(wrong, sureness, 0).max(axis=1)
        return [(row, float(confidence[row])) for row in np.argsort(-confidence)[:most] if wrong[row].any()]

    def to_json(self, by_threshold: Sequence[str] | None = None) -> dict[str, Any]:
        """`by_threshold` names the classes that get a table of thresholds: by default all, up to 50."""
        counts = {"split": self.split, "skipped": len(self.skipped), "seen_in_training": int(self.seen.sum())}
        found = counts | {"classes": self.classes} | self.scores.to_json()
        if self.including_seen:
            found["including_seen"] = self.including_seen.to_json()
        if by_threshold is None and len(self.classes) <= _MOST_CLASSES_BY_THRESHOLD:
            by_threshold = self.classes
        if by_threshold:
            found["thresholds"] = {name: self.thresholds(name) for name in by_threshold}
        return found

    def to_csv(self) -> str:
        header = ["path", "label", "predicted", "correct", "seen_in_training", *(f"p_{c}" for c in self.classes)]
        lines = [csv_line([*header, "error"])]
        for row, path in enumerate(self.paths):
            truth, said = self.names(self.labels[row]), self.names(self.decisions[row])
            shares = [round(value, 6) for value in self.probabilities[row].tolist()]
            lines.append(csv_line([path, truth, said, int(truth == said), int(self.seen[row]), *shares, ""]))
        lines += [csv_line([path, *[""] * (len(header) - 1), error]) for path, error in self.skipped.items()]
        return "".join(lines)
