"""A model's answers on labelled images, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cnncli.data.dataset import may_score_samples
from cnncli.data.groups import Exposure, Groups
from cnncli.data.manifest import Sample, encode
from cnncli.data.origins import Origin
from cnncli.data.splits import first_rows, members
from cnncli.runtime.engine import PROBABILITIES, UNFAMILIAR, Outputs
from cnncli.runtime.errors import listed
from cnncli.runtime.task import Rules, Task
from cnncli.scoring.display import Displayed
from cnncli.scoring.intervals import Grouping, share_interval
from cnncli.scoring.metrics import (
    MinConfidence,
    Scores,
    are_right,
    by_threshold,
    known_labels,
    min_confidences,
    score,
    with_interval,
)
from cnncli.scoring.ranking import Ranking, Roc
from cnncli.support.text import counted, csv_line

_MOST_CLASSES_WITH_CURVES = 50
_USUAL_UNFAMILIAR, _MANY_UNFAMILIAR = 0.02, 0.1  # shares: of a model's own kind of image, and of shifted data


@dataclass(frozen=True)
class GroupScore:
    """One group that the data names, such as a patient."""

    images: int
    accuracy: float
    label: str | None  # None if its images differ
    predicted: str  # from the mean of its images' probabilities


@dataclass(frozen=True, repr=False)
class Evaluation(Displayed):
    """A model's answers on labelled images. `scores` has the figures, and `qualifiers` what they come with."""

    split: str
    task: Task
    samples: list[Sample]
    outputs: Outputs  # the model's, with a row for each sample
    groups: Groups
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable files, and why
    rules: Rules | None = None  # by default the task's plain ones
    notes: tuple[str, ...] = ()  # qualifiers that the answers themselves do not show
    may_score: np.ndarray | None = None  # which labels are a fair test, if other samples than these had a say in it

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def probabilities(self) -> np.ndarray:
        return self.outputs[PROBABILITIES]

    @property
    def seen(self) -> np.ndarray:
        """Which images the model, or one that it grew from, was trained on."""
        return self.groups.exposure == Exposure.SEEN

    @property
    def related(self) -> np.ndarray:
        """Which of the others are related to such an image."""
        return self.groups.exposure == Exposure.RELATED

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
    def fair_rows(self) -> np.ndarray:
        """The images whose labels are a fair test, or all if none is."""
        is_fair = may_score_samples(self.samples) if self.may_score is None else self.may_score
        return np.flatnonzero(is_fair | ~is_fair.any())

    @cached_property
    def exposure(self) -> Exposure:
        """That of the images which count: the least that any image has."""
        return Exposure(self.groups.exposure[self.fair_rows].min())

    @cached_property
    def counted_rows(self) -> np.ndarray:
        """The images that the leading score rests on: the newest to the model, with one of each picture's copies."""
        rows = self._newest_rows
        if len(np.unique(self.groups.copy_id[rows])) == len(rows):
            return rows
        keys = np.column_stack([self.groups.copy_id[rows], self.labels[rows]])
        return rows[np.sort(np.unique(keys, axis=0, return_index=True)[1])]

    @cached_property
    def scores(self) -> Scores:
        return self._score(self.counted_rows)

    @cached_property
    def including_seen(self) -> Scores | None:
        """The figures with the images that the model has seen, or seen relatives of, if `scores` left any out."""
        return self._score(self.fair_rows) if len(self._newest_rows) < len(self.fair_rows) else None

    @cached_property
    def per_group(self) -> dict[str, GroupScore]:
        """A score for each group that the data names."""
        found, is_right = {}, are_right(self.decisions, self.labels)
        for rows, decision in zip(self._named_groups, self._decide(self._group_probabilities), strict=True):
            label = self.names(self.labels[rows[0]]) if self._has_one_label(rows) else None
            name = str(self.samples[rows[0]].group)
            found[name] = GroupScore(len(rows), float(is_right[rows].mean()), label, self.names(decision))
        return found

    @cached_property
    def by_group(self) -> Scores | None:
        """The figures with one answer for each named group, if each has one label."""
        if not self._named_groups or not all(map(self._has_one_label, self._named_groups)):
            return None
        first, probabilities = [rows[0] for rows in self._named_groups], self._group_probabilities
        return score(
            probabilities, self.labels[first], self.task, self._decide(probabilities), self.groups.group_id[first]
        )

    @cached_property
    def unfamiliar(self) -> np.ndarray:
        """Which images are unlike all training images. They are scored like the rest."""
        return self.outputs.get(UNFAMILIAR, np.zeros(len(self.samples))) > 0

    @property
    def has_shifted(self) -> bool:
        """Whether clearly more of the images are unfamiliar than among the model's own kind."""
        is_many = self.unfamiliar.mean() > _MANY_UNFAMILIAR and self.unfamiliar.sum() > 2
        return bool(is_many and share_interval(self.unfamiliar, self.groups.group_id)[0] > _USUAL_UNFAMILIAR)

    @cached_property
    def min_confidences(self) -> list[MinConfidence]:
        """Settings for `--min-confidence`. There are none for multi-label, or from images that the model knows."""
        rows = self.counted_rows
        return (
            []
            if self.labels.ndim == 2 or self.exposure
            else min_confidences(self.probabilities[rows], self.labels[rows])
        )

    def suggestions(self) -> list[str]:
        return [
            f"--min-confidence {each.min_confidence:g} gave {each.accuracy:.0%} right answers on these images, and "
            f"left {each.unsure:.0%} of them unsure."
            for each in self.min_confidences
            if each.unsure
        ]

    def table(self) -> list[list[object]]:
        """A row for each class."""
        rows: list[list[object]] = [
            ["class", "precision", "sensitivity (recall)", "specificity", "AUC", "F1", "AP", "images"]
        ]
        for name, c in self.scores.per_class.items():
            spans = [
                (c.sensitivity, c.sensitivity_interval),
                (c.specificity, c.specificity_interval),
                (c.auc, c.auc_interval),
            ]
            plain = [f"{value:.1%}" if c.support else "-" for value in (c.f1, c.average_precision)]
            precision = f"{c.precision:.1%}" if c.answered else "-"
            rows.append([name, precision, *(with_interval(*pair) for pair in spans), *plain, f"{c.support:,}"])
        return rows

    def headline(self) -> str:
        scores = self.scores
        images = counted(scores.images, "unseen image" if self.including_seen and not self.exposure else "image")
        groups = f" in {counted(scores.groups, 'group')}" if scores.groups < scores.images else ""
        return f"{self.split}, {images}{groups}: {scores.headline()}"

    def qualifiers(self) -> list[str]:
        """Whatever a reader of the score must know too."""
        scores, lines = self.scores, self._exposure_qualifiers()
        if copies := len(self._newest_rows) - scores.images:
            lines.append(f"Copies of one picture count once, which leaves out {counted(copies, 'image')}.")
        if unfair := len(self.samples) - len(self.fair_rows):
            lines.append(f"Only labels drawn at random are scored, which leaves {counted(unfair, 'image')} unscored.")
        origins = {self.samples[row].origin for row in self.counted_rows}
        if origins - {Origin.GIVEN, Origin.RANDOM}:
            lines.append("These images were picked for labelling, not drawn at random, so the score is biased.")
        in_series = self.task.multi_hot(self.labels[self.groups.is_cut]).any(axis=0)
        if crowded := [self.classes[index] for index in np.flatnonzero(in_series)]:
            lines.append(
                f"Nearly all images of {listed(crowded)} look like one scene or series, which had to be split. "
                "The score may not hold for another."
            )
        if absent := [name for name, figures in scores.per_class.items() if not figures.support]:
            lines.append(f"No scored image shows {listed(absent)}.")
        if scores.unsure:
            right = scores.accuracy * scores.images / max(1, scores.images - scores.unsure)
            lines.append(f"{scores.unsure:,} were unsure and count as wrong; {right:.1%} of the rest are right.")
        if strange := int(self.unfamiliar.sum()):
            shift = " That is far more than usual: the data has shifted." * self.has_shifted
            lines.append(f"Unfamiliar to the model, and scored all the same: {counted(strange, 'image')}.{shift}")
        if self.skipped:
            lines.append(f"Left out {counted(len(self.skipped), 'unreadable image')}.")
        return [*lines, *self.notes]

    def sentences(self) -> list[str]:
        """The score, and whatever qualifies it."""
        return [self.headline(), *self.qualifiers()]

    def take(self, rows: np.ndarray) -> "Evaluation":
        """The evaluation of only these `rows`."""
        return replace(
            self,
            samples=[self.samples[row] for row in rows],
            outputs={name: values[rows] for name, values in self.outputs.items()},
            groups=self.groups.take(rows),
            may_score=None if self.may_score is None else self.may_score[rows],
        )

    def thresholds(self, name: str) -> list[dict[str, float]]:
        """Precision and recall by threshold, for the class of this `name`."""
        return by_threshold(*self._against_the_rest(name))

    def roc(self, name: str) -> Roc | None:
        """The ROC curve of the class of this `name`, if some images show it and some do not."""
        probability, positive = self._against_the_rest(name)
        if positive.all() or not positive.any():
            return None
        return Ranking(probability, positive, ~positive, Grouping(np.arange(len(positive)))).roc()

    def names(self, answer: np.ndarray) -> str:
        """One row of `labels` or `decisions` in words."""
        return ";".join(self.task.names(answer))

    def mistakes(self, most: int) -> list[tuple[int, float]]:
        """The rows of the `most` confident mistakes, each with that confidence."""
        truth, said = self.task.multi_hot(self.labels), self.task.multi_hot(self.decisions)
        sureness = np.where(said, self.probabilities, 1 - self.probabilities)
        wrong = (said != truth) & self._known if self.labels.ndim == 2 else (said & ~truth)
        confidence = np.where(wrong, sureness, 0).max(axis=1)
        # One of each group, or six shots of one part would fill the page.
        order = np.argsort(-confidence, kind="stable")
        order = order[first_rows(self.groups.group_id[order]) == np.arange(len(order))]
        return [(row, float(confidence[row])) for row in order[:most] if wrong[row].any()]

    def to_json(self, by_threshold: Sequence[str] | None = None, *, is_brief: bool = False) -> dict[str, Any]:
        """The figures as plain values.

        Args:
            by_threshold: the classes that get a table of thresholds and a ROC curve: by default all, up to 50.
            is_brief: leave out those, and the score for each group.
        """
        found: dict[str, Any] = {
            "split": self.split,
            "skipped": len(self.skipped),
            "seen_in_training": int(self.seen.sum()),
            "related_to_training": int(self.related.sum()),
            "copies": len(self._newest_rows) - len(self.counted_rows),
            "unfamiliar": int(self.unfamiliar.sum()),
            "min_confidence": [vars(each) for each in self.min_confidences],
            "qualifiers": self.qualifiers(),
            "classes": self.classes,
            **self.scores.to_json(),
        }
        for name in ("including_seen", "by_group"):
            if scores := getattr(self, name):
                found[name] = scores.to_json()
        if is_brief:
            return found
        if by_threshold is None and len(self.classes) <= _MOST_CLASSES_WITH_CURVES:
            by_threshold = self.classes
        if by_threshold:
            found["thresholds"] = {name: self.thresholds(name) for name in by_threshold}
            found["roc"] = {name: curve._asdict() for name in by_threshold if (curve := self.roc(name))}
        if self.per_group:
            found["per_group"] = {name: vars(figures) for name, figures in self.per_group.items()}
        return found

    def rows(self) -> list[list[object]]:
        """A table with a header, and a row for each image."""
        header = ["path", "label", "predicted", "correct", "seen_in_training", *(f"p_{c}" for c in self.classes)]
        header += ["error", "related_to_training", "counted", "group"]
        is_counted = np.isin(np.arange(len(self.samples)), self.counted_rows)
        is_right, seen, related = are_right(self.decisions, self.labels), self.seen, self.related
        rows: list[list[object]] = [[*header]]
        for row, sample in enumerate(self.samples):
            answer = [self.names(self.labels[row]), self.names(self.decisions[row]), int(is_right[row]), int(seen[row])]
            shares = [round(value, 6) for value in self.probabilities[row].tolist()]
            group = sample.group or int(self.groups.group_id[row])
            rows.append([sample.path, *answer, *shares, "", int(related[row]), int(is_counted[row]), group])
        return rows + [[path, *[""] * (len(header) - 5), why, "", 0, ""] for path, why in self.skipped.items()]

    def to_csv(self) -> str:
        return "".join(map(csv_line, self.rows()))

    def _exposure_qualifiers(self) -> list[str]:
        lines = []
        if self.exposure is Exposure.SEEN:
            lines.append("The model was trained on all of these images, so this says little about new ones.")
        elif self.exposure is Exposure.RELATED:
            lines.append("All of these images are related to training images, so this says little about new ones.")
        if both := self.including_seen:
            exposure = self.groups.exposure[self.fair_rows]
            kinds = {Exposure.SEEN: "identical to a training image", Exposure.RELATED: "related to a training image"}
            counts = {words: int((exposure == kind).sum()) for kind, words in kinds.items() if kind > self.exposure}
            left_out = " and the ".join(f"{counted(n, 'image')} {words}" for words, n in counts.items() if n)
            lines.append(f"With the {left_out}: {f'{both.main:.1%}' if both.map is None else f'mAP {both.map:.3f}'}.")
        return lines

    @cached_property
    def _newest_rows(self) -> np.ndarray:
        return self.fair_rows[self.groups.exposure[self.fair_rows] == self.exposure]

    @cached_property
    def _known(self) -> np.ndarray:
        return known_labels(self.labels, self.probabilities.shape)

    @cached_property
    def _named_groups(self) -> list[np.ndarray]:
        rows = np.array([row for row in self.counted_rows if self.samples[row].group], int)
        names = np.array([self.samples[row].group for row in rows], str)
        return [rows[part] for part in members(np.unique(names, return_inverse=True)[1])]

    @cached_property
    def _group_probabilities(self) -> np.ndarray:
        means = [self.probabilities[rows].mean(axis=0) for rows in self._named_groups]
        return np.array(means).reshape(-1, len(self.classes))

    def _has_one_label(self, rows: np.ndarray) -> bool:
        return bool((self.labels[rows] == self.labels[rows[0]]).all())

    def _decide(self, probabilities: np.ndarray) -> np.ndarray:
        return self.task.decide(probabilities, self.rules or self.task.rules())

    def _score(self, rows: np.ndarray) -> Scores:
        group_id = self.groups.group_id[rows]
        return score(self.probabilities[rows], self.labels[rows], self.task, self.decisions[rows], group_id)

    def _against_the_rest(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        column = self.task.index(name)
        rows = self.counted_rows[self._known[self.counted_rows, column]]
        return self.probabilities[rows, column], self.task.multi_hot(self.labels[rows])[:, column]


def model_label_notes(samples: Sequence[Sample]) -> tuple[str, ...]:
    """The qualifier for images held out from these training `samples`, if a model labelled some of those."""
    if not any(sample.origin is Origin.MODEL for sample in samples):
        return ()
    return (
        "The model's own labels in the file were made with knowledge of these images, so this score is flattered. "
        "Take them back in `cnn label` for a fair one.",
    )
