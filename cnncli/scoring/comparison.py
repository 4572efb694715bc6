"""Two models' answers on the same images: the paired difference, and where they disagree."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cnncli.data.groups import Groups
from cnncli.data.splits import joined
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.task import Task
from cnncli.scoring.display import Displayed
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.intervals import Difference, Grouping, difference, sign_test
from cnncli.scoring.metrics import are_right, main_figure, with_interval
from cnncli.support.text import counted


@dataclass(frozen=True)
class Disagreement:
    path: str
    label: str
    a: str  # each model's answer
    b: str


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """`a` and `b` score the same images. The `difference` is b less a."""

    names: tuple[str, str]
    a: Evaluation
    b: Evaluation
    difference: Difference
    p_value: float | None  # of the sign test over groups; None for mAP
    only_a_right: int
    only_b_right: int
    disagreements: list[Disagreement]

    def to_json(self) -> dict[str, Any]:
        measure = self.a.task.measure.lower()
        sides = {
            side: {"model": name, measure: found.scores.main, "interval": found.scores.main_interval}
            for side, name, found in zip("ab", self.names, (self.a, self.b), strict=True)
        }
        return {
            "images": self.a.scores.images,
            "groups": self.a.scores.groups,
            **sides,
            "difference": self.difference.value,
            "interval": self.difference.interval,
            "p_value": self.p_value,
            "only_a_right": self.only_a_right,
            "only_b_right": self.only_b_right,
            "disagreements": [vars(each) for each in self.disagreements],
            "qualifiers": self.a.qualifiers(),
        }

    def sentences(self) -> list[str]:
        scores = self.a.scores
        groups = f" in {counted(scores.groups, 'group')}" if scores.groups < scores.images else ""
        test = "" if self.p_value is None else f" (sign test p = {self.p_value:.2g})"
        return [
            f"B less A is {self.sentence()}{test}.",
            f"{self.a.split}, {counted(scores.images, 'image')}{groups} that neither model had seen.",
            *self.a.qualifiers(),
        ]

    def table(self) -> list[list[object]]:
        sides = zip(
            "AB", self.names, (self.a.scores, self.b.scores), (self.only_a_right, self.only_b_right), strict=True
        )
        return [
            ["", "model", self.a.task.measure, "right alone"],
            *([letter, name, with_interval(s.main, s.main_interval), alone] for letter, name, s, alone in sides),
        ]

    def sentence(self) -> str:
        low, high = self.difference.interval
        points = f"{100 * self.difference.value:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
        better = self.names[self.difference.value > 0]
        return f"{points}: {f'{better} is better' if self.difference.is_clear else 'no clear difference'}"


def paired(names: tuple[str, str], a: Evaluation, b: Evaluation) -> Comparison:
    """Compare evaluations `a` and `b`, of the same samples and task, on the images that are newest to both models."""
    one, other = a.groups, b.groups
    groups = Groups(
        joined(one.group_id, other.group_id),
        joined(one.copy_id, other.copy_id),
        np.maximum(one.exposure, other.exposure),
        one.is_cut | other.is_cut,
    )
    a, b = replace(a, groups=groups), replace(b, groups=groups)
    rows = a.counted_rows
    grouping, labels = Grouping(groups.group_id[rows]), a.labels[rows]
    figures = [main_figure(side.probabilities[rows], labels, a.task, grouping) for side in (a, b)]
    a_right, b_right = (are_right(side.decisions[rows], labels) for side in (a, b))
    differing = rows[(a.decisions[rows] != b.decisions[rows]).reshape(len(rows), -1).any(axis=1)]
    return Comparison(
        names,
        a,
        b,
        difference(*figures),
        sign_test(a_right, b_right, grouping) if a.scores.map is None else None,
        int((a_right & ~b_right).sum()),
        int((b_right & ~a_right).sum()),
        [
            Disagreement(a.paths[row], *(a.names(answers[row]) for answers in (a.labels, a.decisions, b.decisions)))
            for row in differing
        ],
    )


def in_terms_of(task: Task, probabilities: np.ndarray, classes: list[str]) -> dict[str, np.ndarray]:
    """A model's `probabilities` of its `classes`, as outputs with a column for each of the `task`'s. New ones get 0."""
    columns = dict(zip(classes, probabilities.T, strict=True))
    nothing = np.zeros(len(probabilities), probabilities.dtype)
    return {PROBABILITIES: np.stack([columns.get(name, nothing) for name in task.classes], axis=1)}
