"""Scores as text."""

from typing import TYPE_CHECKING

from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import rarer_class, with_interval
from cnncli.support.text import counted, table

if TYPE_CHECKING:
    from cnncli.analysis.robustness import Robustness
    from cnncli.api.folds import CrossValidation
    from cnncli.scoring.comparison import Comparison

_MOST_CLASSES_IN_A_MATRIX = 20
_MOST_LINES = 10


def evaluation_text(evaluation: Evaluation, by_threshold: list[str] | None) -> str:
    scores, classes = evaluation.scores, evaluation.classes
    overall = [f"macro F1 {scores.macro_f1:.1%}", f"calibration error {scores.calibration_error:.1%}"]
    if scores.auc is not None:
        overall.insert(0, f"AUC {with_interval(scores.auc, scores.auc_interval)}")
    if scores.map is None:
        overall.insert(
            0, f"balanced accuracy {with_interval(scores.balanced_accuracy, scores.balanced_accuracy_interval)}"
        )
    parts = [
        "\n".join([*evaluation.sentences(), f"Also: {', '.join(overall)}.", *evaluation.suggestions()]),
        table(evaluation.table()),
    ]
    if evaluation.per_group:
        parts.append(_groups_text(evaluation))
    if scores.confusion and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        matrix = [[name, *counts] for name, counts in zip(classes, scores.confusion, strict=True)]
        parts.append(table([["true \\ predicted", *(name[:10] for name in classes)], *matrix]))
    elif scores.confused:
        parts.append(table([["most confused: true", "taken for", "images"], *scores.confused[:20]], left=(0, 1)))
    for name in by_threshold or ([rarer_class(scores)] if len(classes) == 2 else []):
        if curve := evaluation.thresholds(name):
            points = [[f"{p['threshold']:g}", f"{p['precision']:.1%}", f"{p['recall']:.1%}"] for p in curve]
            parts.append(table([[f"--threshold {name}=", "precision", "recall"], *points]))
    return "\n\n".join(parts)


def comparison_text(found: "Comparison") -> str:
    parts = [*found.sentences(), "", table(found.table(), left=(0, 1))]
    if found.disagreements:
        rows = [[each.path, each.label, each.a, each.b] for each in found.disagreements[:_MOST_LINES]]
        rest = "; --format json lists all" if len(found.disagreements) > _MOST_LINES else ""
        parts += ["", f"They disagree on {counted(len(found.disagreements), 'image')}{rest}:"]
        parts.append(table([["image", "label", "A", "B"], *rows], left=range(4)))
    return "\n".join(parts)


def folds_text(found: "CrossValidation") -> str:
    spread = found.spread()
    rows = [
        [number, fold["images"], *(f"{fold[name]:.1%}" for name in spread)]
        for number, fold in enumerate(found.folds, 1)
    ]
    rows += [[key, "", *(f"{figures[key]:.1%}" for figures in spread.values())] for key in ("mean", "std")]
    header = ["fold", "images", *(name.replace("_", " ") for name in spread)]
    advice = "For a model to use, train once more without --folds."
    return "\n".join([table([header, *rows]), "", *found.estimate.sentences(), advice])


def robustness_text(found: "Robustness") -> str:
    rows = [
        [name, "  ".join(f"{amount:g}: {value:.0%}" for amount, value in curve.scores.items()), curve.advice or ""]
        for name, curve in found.curves.items()
    ]
    header = ["change", f"amount: {found.measure} on {found.images:,} images", "would help"]
    return "\n".join([table([header, *rows], left=(0, 1, 2)), *found.qualifiers])


def _groups_text(evaluation: Evaluation) -> str:
    weakest = sorted(evaluation.per_group.items(), key=lambda item: item[1].accuracy)
    rows = [
        [name, f"{g.images:,}", f"{g.accuracy:.1%}", "several" if g.label is None else g.label, g.predicted]
        for name, g in weakest[:_MOST_LINES]
    ]
    lines = [table([["group, weakest first", "images", "right", "label", "answer"], *rows], left=(0, 3, 4))]
    if len(weakest) > _MOST_LINES:
        lines.append(f"--format json has all {len(weakest):,} groups.")
    if evaluation.by_group:
        lines.append(f"With one answer for each group: {evaluation.by_group.headline()}")
    return "\n".join(lines)
