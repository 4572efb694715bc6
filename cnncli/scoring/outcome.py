"""What a finished run has to say: its estimate, its other scores, and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from cnncli.scoring.estimate import SOURCES, Estimate
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import Scores, span
from cnncli.scoring.verdict import Verdict, judge


@dataclass(frozen=True)
class Outcome:
    evaluations: dict[str, Evaluation]  # by source
    estimate: Estimate | None  # None if no image was held out
    verdicts: list[Verdict]

    @property
    def leading(self) -> Evaluation | None:
        """The evaluation that the estimate comes from."""
        return self.evaluations[self.estimate.source] if self.estimate else None

    def sentences(self) -> list[str]:
        """The estimate first, and then the other scores, each with its qualifiers."""
        if not (self.estimate and (leading := self.leading)):
            return ["No image was held out, so there is no telling how the model does on new ones."]
        lines, scores = self.estimate.sentences(), leading.scores
        if scores.map is None and abs(scores.balanced_accuracy - scores.accuracy) > 0.02:
            balanced = f"{scores.balanced_accuracy:.1%} (95% interval {span(scores.balanced_accuracy_interval)})"
            lines.append(f"Balanced accuracy, in which every class counts the same, is {balanced}.")
        lines += leading.suggestions()
        for other in self.evaluations.values():
            if not set(other.paths) <= set(leading.paths):  # validation may be a part of the out-of-fold images
                lines += [other.headline(), *(f"  {line}" for line in other.qualifiers() if line not in lines)]
        return lines

    def to_json(self) -> dict[str, Any]:
        return {
            "estimate": self.estimate and self.estimate.to_json(),
            "summary": [*self.sentences(), *(f"{v.finding} {v.advice}" for v in self.verdicts)],
            "verdict": [vars(verdict) for verdict in self.verdicts],
            **{source: evaluation.to_json(is_brief=True) for source, evaluation in self.evaluations.items()},
        }


def conclude(
    evaluations: dict[str, Evaluation],
    history: Sequence[Mapping],
    best_epoch: int,
    *,
    has_backbone: bool,
    is_val_given: bool,
    on_half: Scores | None,
) -> Outcome:
    """Choose the estimate, and judge the run by it.

    Args:
        evaluations: by source: test, out_of_fold or val.
        history: the run's epochs.
        best_epoch: the one that was kept.
        has_backbone: whether the first layer is pretrained.
        is_val_given: whether the user drew the validation split, perhaps from another camera or hospital.
        on_half: the out-of-fold figures after training on half as many images.
    """
    if not (source := _best_founded(evaluations, is_val_given)):
        return Outcome(
            evaluations, None, [Verdict("There were no validation images to judge the fit by.", "Set `data.val`.")]
        )
    leading, estimate = evaluations[source], Estimate.of(evaluations[source], source)
    if source == "val":
        estimate = _allowing_for_the_choice(estimate, history, best_epoch)
    if source != "test" and "test" in evaluations:
        note = "Every test image is identical or related to a training image, so the test score is not used."
        estimate = replace(estimate, qualifiers=(*estimate.qualifiers, note))
    # What the training data promised, to hold images from elsewhere against.
    promises = {"test": ("out_of_fold", "val"), "val": ("out_of_fold",)}.get(source, ())
    expected = next((Estimate.of(evaluations[name], name) for name in promises if name in evaluations), None)
    verdicts = judge(
        history,
        leading.scores,
        has_backbone,
        interval=estimate.interval,
        expected=expected,
        on_half=on_half,
        has_shifted=leading.has_shifted,
        split="test" if source == "test" else "validation",
        is_out_of_fold=source == "out_of_fold",
    )
    if leading.exposure:
        finding = "No held-out image is new to the model, so the score says little."
        verdicts = [Verdict(finding, "Hold out images of other subjects or scenes; `cnn check` shows the leaks.")]
    return Outcome(evaluations, estimate, verdicts)


def _best_founded(evaluations: Mapping[str, Evaluation], is_val_given: bool) -> str | None:
    """The source to lead with: the test images, else the many out-of-fold answers, else the validation images."""
    sources = [source for source in SOURCES if source in evaluations]
    if is_val_given and {"out_of_fold", "val"} <= evaluations.keys():
        pooled, val = evaluations["out_of_fold"].scores, evaluations["val"].scores
        low, high = val.main_interval
        if not evaluations["val"].exposure and (val.groups >= pooled.groups or not low <= pooled.main <= high):
            sources.remove("out_of_fold")
    return min(sources, key=lambda source: evaluations[source].exposure, default=None)


def _allowing_for_the_choice(estimate: Estimate, history: Sequence[Mapping], best_epoch: int) -> Estimate:
    """The `estimate` from validation images that also picked the `best_epoch` of this `history`.

    The best of many noisy scores is partly luck. The late epochs' median is not, so the interval also reaches down
    by the best epoch's lead over that, as far as luck could account for it.
    """
    scores = {line["epoch"]: line[f"val_{estimate.measure}"] for line in history if line["val_loss"] is not None}
    late, (low, high) = list(scores.values())[len(scores) // 2 :], estimate.interval
    if len(scores) < 2 or (luck := min(scores[best_epoch] - median(late), estimate.value - low)) < 0.005:
        return estimate
    note = f"These images also picked the best of {len(scores)} epochs, so the interval reaches further down."
    return replace(estimate, interval=(max(0.0, low - luck), high), qualifiers=(*estimate.qualifiers, note))
