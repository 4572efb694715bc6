"""A linear head on a frozen backbone's features, and its answers for images that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from cnncli.data import splits
from cnncli.nn.backbones import Slot
from cnncli.nn.losses import Loss
from cnncli.training.blend import Evidence, fit_blend
from cnncli.training.candidates import Candidate
from cnncli.training.head import FOLDS, Examples, fit_linear


@dataclass(frozen=True)
class Probe:
    weight: Tensor  # (units, features)
    bias: Tensor
    held_out_logits: Tensor  # for each image that a person labelled, from heads that saw nothing of its group
    logits_on_half: Tensor | None = None  # the same, from heads that were fitted on half of the groups
    temperature: float = 1.0
    slots: frozenset[Slot] = frozenset()  # those of a pooled backbone that the weights use


def fit_probe(
    evidence: Evidence, is_checked: np.ndarray, candidates: Sequence[Candidate], loss: Loss, units: int, seed: int
) -> Probe:
    """A blend of the `candidates`, or without any, logistic regression with so many `units`; `seed` draws the folds.

    Labels in the `evidence` for which `is_checked` is False are a model's suggestions. That model had seen the
    other labels, so they would give those away: they train the head, but no head that answers held-out images.
    """

    def fitted(part: Evidence) -> Probe:
        if candidates:
            blend = fit_blend(part, candidates, loss, seed)
            return Probe(blend.weight, blend.bias, blend.held_out_logits, blend.logits_on_half, slots=blend.slots)
        folds = splits.folds(loss.task.strata(part.targets), part.group_id, FOLDS, [seed])
        fit = fit_linear(Examples(part.features, part.targets), loss, units, folds)
        assert fit.held_out_logits is not None
        temperature = loss.fit_temperature(fit.held_out_logits, part.targets)
        return Probe(fit.weight, fit.bias, fit.held_out_logits, temperature=temperature)

    whole = fitted(evidence)
    if is_checked.all():
        return whole
    graded = fitted(evidence.take(np.flatnonzero(is_checked)))
    # Suggestions agree with the head, which makes it too sure. Its logits take the size of the graded ones.
    scale = graded.held_out_logits.std() / whole.held_out_logits[is_checked].std().clamp(min=1e-6)
    return replace(graded, weight=scale * whole.weight, bias=scale * whole.bias, slots=whole.slots)
