"""Scores as text."""

from typing import TYPE_CHECKING

import numpy as np

from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import most_confused
from cnncli.support.text import table

if TYPE_CHECKING:
    from cnncli.analysis.robustness import Robustness
    from cnncli.api.folds import CrossValidation

_MOST_CLASSES_IN_A_MATRIX = 20


def evaluation_text(evaluation: Evaluation, by_threshold: list[str] | None) -> str:
    scores, classes = evaluation.scores, evaluation.classes
    overall = f"Balanced accuracy {scores.balanced_accuracy:.1%}, macro" if scores.map is None else "Macro"
    overall += f" F1 {scores.macro_f1:.1%}, calibration error {scores.calibration_error:.1%}."
    rows = [
        [
            name,
            *(f"{value:.1%}" if c.support else "-" for value in (c.precision, c.recall, c.f1, c.average_precision)),
            f"{c.support:,}",
        ]
        for name, c in scores.per_class.items()
    ]
    parts = [
        "\n".join([*evaluation.sentences(), overall]),
        table([["class", "precision", "recall", "F1", "AP", "images"], *rows]),
    ]
    if scores.confusion and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        matrix = [[name, *counts] for name, counts in zip(classes, scores.confusion, strict=True)]
        parts.append(table([["true \\ predicted", *(name[:10] for name in classes)], *matrix]))
    elif scores.confusion:
        parts.append(
            table(
                [["most confused: true", "taken for", "images"], *most_confused(scores.confusion, classes)], left=(0, 1)
            )
        )
    # Of two classes, the rarer is usually the one to be caught.
    rarer = classes[::-1][int(np.argmin([c.support for c in scores.per_class.values()][::-1]))]
    for name in by_threshold or ([rarer] if len(classes) == 2 else []):
        if curve := evaluation.thresholds(name):
            points = [[f"{p['threshold']:g}", f"{p['precision']:.1%}", f"{p['recall']:.1%}"] for p in curve]
            parts.append(table([[f"--threshold {name}=", "precision", "recall"], *points]))
    return "\n\n".join(parts)


def robustness_text(found: "Robustness") -> str:
    rows = [
        [name, "  ".join(f"{amount:g}: {value:.0%}" for amount, value in curve.scores.items()), curve.advice or ""]
        for name, curve in found.curves.items()
    ]
    return table(
        [["change", f"amount: {found.measure} on {found.images:,} images", "would help"], *rows], left=(0, 1, 2)
    )


def folds_text(result: "CrossValidation") -> str:
    spread = result.spread()
    rows = [[n, fold["images"], *(f"{fold[name]:.1%}" for name in spread)] for n, fold in enumerate(result.folds, 1)]
    rows += [[key, "", *(f"{figures[key]:.1%}" for figures in spread.values())] for key in ("mean", "std")]
    header = ["fold", "images", *(name.replace("_", " ") for name in spread)]
    return f"{table([header, *rows])}\n\nFor a model to use, train once more without --folds."
