"""The one figure that a run leads with, wherever it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cnncli.scoring.intervals import Interval, allowing_for_folds
from cnncli.support.text import counted

if TYPE_CHECKING:
    from cnncli.scoring.evaluation import Evaluation

SOURCES = {"test": "test image", "out_of_fold": "out-of-fold image", "val": "validation image"}


@dataclass(frozen=True)
class Estimate:
    """What to expect of a model on new images."""

    measure: str  # accuracy or map
    value: float
    interval: Interval  # at 95%
    images: int
    groups: int
    source: str  # test, out_of_fold or val
    baseline: float  # what answers that ignore the image would score
    qualifiers: tuple[str, ...] = ()

    @classmethod
    def of(cls, evaluation: "Evaluation", source: str) -> "Estimate":
        scores = evaluation.scores
        measure, qualifiers = "accuracy" if scores.map is None else "map", tuple(evaluation.qualifiers())
        counts = scores.images, scores.groups
        interval = scores.main_interval
        if source == "out_of_fold":
            interval = allowing_for_folds(scores.main, interval, scores.main_baseline)
        return cls(measure, scores.main, interval, *counts, source, scores.main_baseline, qualifiers)

    @classmethod
    def from_result(cls, result: Mapping[str, Any]) -> "Estimate | None":
        """The estimate in a run's `result`. Results of format 1 have none."""
        if not (stored := result.get("estimate")):
            return None
        measure = "map" if "map" in stored else "accuracy"
        rest = (stored[key] for key in ("images", "groups", "source", "baseline"))
        return cls(measure, stored[measure], tuple(stored["interval"]), *rest, tuple(stored["qualifiers"]))  # type: ignore[call-arg]

    def to_json(self) -> dict[str, Any]:
        rest = {key: value for key, value in vars(self).items() if key not in ("measure", "value")}
        return {self.measure: self.value, **rest}

    @property
    def measure_name(self) -> str:
        return "mAP" if self.measure == "map" else self.measure

    def written(self, value: float) -> str:
        """A `value` of this measure as text."""
        return f"{value:.3f}" if self.measure == "map" else f"{value:.1%}"

    @property
    def span(self) -> str:
        return " to ".join(map(self.written, self.interval))

    def sentences(self) -> list[str]:
        groups = f" in {counted(self.groups, 'group')}" if self.groups < self.images else ""
        baseline = f"{'baseline' if self.measure == 'map' else 'majority baseline'} {self.written(self.baseline)}"
        return [
            f"Estimate for new images: {self.measure_name} {self.written(self.value)} (95% interval {self.span}; "
            f"{baseline}), from {counted(self.images, SOURCES[self.source])}{groups}.",
            *self.qualifiers,
        ]
