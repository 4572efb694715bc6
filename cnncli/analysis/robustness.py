"""How a model's score holds up when the pictures change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnncli.data.images import decode_all
from cnncli.nn import transforms
from cnncli.nn.device import as_images, as_pixels
from cnncli.runs.answers import OUT_OF_FOLD_NOTE
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.parallel import batched
from cnncli.runtime.predictor import Predictor
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import score

MOST_IMAGES = 400
_HARMFUL_DROP = 0.05


class Change(NamedTuple):
    unit: str
    key: str  # the augmentation that trains against it
    amounts: tuple[float, ...]
    neutral: float
    apply: Callable[[Tensor, Tensor], Tensor]


def _rotate(images: Tensor, degrees: Tensor) -> Tensor:
    return transforms.warp(images, transforms.rotation(degrees.numpy()), np.zeros((len(images), 2)), "edge")


def _shift(images: Tensor, share: Tensor) -> Tensor:
    return transforms.warp(images, np.tile(np.eye(2), (len(images), 1, 1)), np.outer(share.numpy(), [1, 1]), "edge")


def _zoom(images: Tensor, factor: Tensor) -> Tensor:
    return transforms.warp(images, factor.numpy()[:, None, None] * np.eye(2), np.zeros((len(images), 2)), "edge")


CHANGES = {
    "rotation": Change("degrees", "rotate", (-45, -30, -15, 0, 15, 30, 45), 0, _rotate),
    "brightness": Change("factor", "brightness", (0.4, 0.7, 1, 1.3, 1.6), 1, transforms.brighten),
    "contrast": Change("factor", "contrast", (0.4, 0.7, 1, 1.4), 1, transforms.contrast),
    "blur": Change("share of the side", "blur", (0, 0.01, 0.02, 0.04), 0, transforms.blur),
    "shift": Change("share of the side", "shift", (-0.2, -0.1, 0, 0.1, 0.2), 0, _shift),
    "zoom": Change("factor", "zoom", (0.6, 0.8, 1, 1.2, 1.4), 1, _zoom),
}


@dataclass(frozen=True)
class Curve:
    unit: str
    scores: dict[float, float]  # accuracy (or mAP) by amount
    advice: str | None  # a setting that covers the amounts which cost over five points


@dataclass(frozen=True)
class Robustness:
    images: int
    measure: str
    curves: dict[str, Curve]
    qualifiers: list[str]

    def chart(self) -> bytes:
        """A PNG file with a panel for each change."""
        from cnncli.reports import charts

        return charts.robustness({f"{name} ({c.unit})": c.scores for name, c in self.curves.items()}, self.measure)


def robustness(evaluation: Evaluation, predictor: Predictor, tta: bool = False) -> Robustness:
    """The evaluation's score under each change, on up to 400 of its images, evenly spread.

    Args:
        evaluation: What `evaluate` returned.
        predictor: The same model, as `load` returns it.
        tta: Average over the flips that training used.
    """
    card, rows = predictor.card, evaluation.counted_rows
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_IMAGES)).astype(int)]
    found: dict[tuple[str, float], list[np.ndarray]] = {
        (name, amount): [] for name, change in CHANGES.items() for amount in set(change.amounts) - {change.neutral}
    }
    unchanged = []
    decoded = decode_all([evaluation.samples[row].source for row in rows], card.preprocessing, "Robustness")
    for batch in batched(decoded, predictor.engine.batch_size):
        originals = np.stack([np.asarray(image.pixels) for image in batch])
        images = as_images(originals)
        unchanged.append(predictor.outputs(originals, tta)[PROBABILITIES])
        changed = [as_pixels(CHANGES[name].apply(images, torch.full((len(batch),), float(n)))) for name, n in found]
        answers = predictor.engine.map(lambda pixels: predictor.outputs(pixels, tta)[PROBABILITIES], changed)
        for parts, probabilities in zip(found.values(), answers, strict=True):
            parts.append(probabilities)

    def scored(parts: list[np.ndarray]) -> float:
        return score(np.concatenate(parts), evaluation.labels[rows], card.task).main

    plain, curves = scored(unchanged), {}
    for name, change in CHANGES.items():
        scores = {a: plain if a == change.neutral else scored(found[name, a]) for a in change.amounts}
        harmful = [abs(amount - change.neutral) for amount, value in scores.items() if value < plain - _HARMFUL_DROP]
        curves[name] = Curve(change.unit, scores, f"augment.{change.key}: {max(harmful):g}" if harmful else None)
    note = "The model has learnt these images or their relatives, so it may bear changes to new ones less well."
    is_learnt = bool(evaluation.exposure) or OUT_OF_FOLD_NOTE in evaluation.notes
    return Robustness(len(rows), card.task.measure, curves, [note] * is_learnt)
