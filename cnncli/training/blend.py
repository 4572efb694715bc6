"""The head on a pooled backbone: several cheap heads on parts of its features, blended by their held-out answers.

A mean of linear heads is a linear head, so the blend costs nothing when it predicts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cnncli.data import splits
from cnncli.nn.backbones import Slot
from cnncli.nn.losses import Loss
from cnncli.training.candidates import Candidate
from cnncli.training.head import FOLDS, Examples, fit_linear
from cnncli.training.ridge import fit_ridge, held_out_within, principal_components

_PICKS = 5  # heads in a blend, among which one may count several times
_COPIES_SHARE = 0.15  # of the loss that chooses
_SHAKINESS_WEIGHT = 3.0  # of a feature's change under another camera, beside its variance between images
_COPIES_MISLEAD = 0.7  # copies are dropped if the loss without them is under this share of the loss with them
_GROUPS_TO_STOP_EARLY = 100  # on fewer, shallow blocks could match the deep ones by luck
_SHALLOW_MAY_LOSE = 1.02
_MOST_TO_TRY_ALL = 800  # images; past it, a sample decides which candidates are worth fitting
_MOST_LOGISTIC_WORK = 3e7  # examples x components x classes
_TOWARDS_BALANCE = 1 / 3  # further, common classes lose more than rare ones gain
_UNEVEN = 3  # the largest class over the smallest
_LOGIT_SCALES = 0.5, 50.0


@dataclass(frozen=True)
class Evidence:
    """Labelled images' features, with those of a changed copy for some of them."""

    features: Tensor
    targets: np.ndarray
    group_id: np.ndarray
    copies: Tensor
    copied: np.ndarray  # the row of each copy's original

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def originals(self) -> np.ndarray:
        """For the images and then the copies, the row that holds the target and the group."""
        return np.concatenate([np.arange(len(self)), self.copied])

    def take(self, rows: np.ndarray) -> "Evidence":
        """Only these sorted `rows`, and their copies."""
        kept = np.isin(self.copied, rows)
        copies = self.copies[torch.from_numpy(kept)], np.searchsorted(rows, self.copied[kept])
        return Evidence(self.features[rows], self.targets[rows], self.group_id[rows], *copies)


@dataclass(frozen=True)
class Blend:
    weight: Tensor  # (classes, features); the logits that it gives are calibrated
    bias: Tensor
    held_out_logits: Tensor  # for each image, with its group left out of the fits and of the choice among them
    logits_on_half: Tensor  # the same, from heads that were fitted on half of the groups
    slots: frozenset[Slot]  # those that the weights use


@dataclass(frozen=True)
class _Head:
    candidate: Candidate
    weight: Tensor  # (features, classes), zero outside the candidate's columns
    bias: Tensor
    held_out: Tensor  # logits for the images and then the copies
    within: Callable[[np.ndarray], Tensor] | None = None  # the same for some rows, had the others never been seen


def fit_blend(evidence: Evidence, candidates: Sequence[Candidate], loss: Loss, seed: int = 0) -> Blend:
    """The best blend of heads on the `candidates`, by their `loss` on held-out groups. `seed` draws the folds.

    If the loss has class weights, the logits move part of the way to them.
    """
    plain, groups = replace(loss, weights=None), len(np.unique(evidence.group_id))
    if groups < 2 * len(loss.task.classes):  # too few to hold any out, so each image stands for itself
        evidence = replace(evidence, group_id=np.arange(len(evidence)))
    if len(evidence) < 2 * len(loss.task.classes):
        candidates = candidates[:1]
    if groups < _GROUPS_TO_STOP_EARLY:
        candidates = [candidate for candidate in candidates if not candidate.is_shallow] or candidates
    if len(evidence) > _MOST_TO_TRY_ALL:
        sample = np.sort(np.random.default_rng(seed).permutation(len(evidence))[:_MOST_TO_TRY_ALL])
        fitted = _Fitter(evidence.take(sample), plain, seed)
        used = {head.candidate for head in fitted.choose([fitted.ridge(candidate) for candidate in candidates])}
        candidates = [candidate for candidate in candidates if candidate in used]

    fitter = _Fitter(evidence, plain, seed)
    heads = [fitter.ridge(candidate) for candidate in candidates]
    unaided = _Fitter(replace(evidence, copies=evidence.copies[:0], copied=evidence.copied[:0]), plain, seed)
    if fitter.is_misled_by_copies(fitter.choose(heads)[0], unaided):
        fitter, heads = unaided, [unaided.ridge(candidate) for candidate in candidates]
    among_ridge = fitter.choose(heads)
    chosen = fitter.choose([*heads, *fitter.logistic(among_ridge[0].candidate)])
    logits, on_half = (part[: len(evidence)] for part in fitter.graded(heads, among_ridge))
    temperature = plain.fit_temperature(logits, evidence.targets)
    shift = 0.0 if loss.weights is None else loss.weights.cpu().log() * _TOWARDS_BALANCE
    return Blend(
        weight=_mean([head.weight for head in chosen]).T / temperature,
        bias=_mean([head.bias for head in chosen]) / temperature + shift,
        held_out_logits=logits / temperature + shift,
        logits_on_half=on_half / temperature + shift,
        slots=frozenset(slot for head in chosen for slot in head.candidate.slots),
    )


class _Fitter:
    """Fits and judges heads on one body of evidence. Its rows are the images, and then the copies."""

    def __init__(self, evidence: Evidence, loss: Loss, seed: int) -> None:
        self.evidence, self.loss, originals = evidence, loss, evidence.originals
        self.targets, self.group_id = evidence.targets[originals], evidence.group_id[originals]
        self.soft_targets = loss.soft_targets(self.targets)
        self.is_copy = torch.arange(len(originals)) >= len(evidence)
        self.fold = splits.folds(loss.task.strata(evidence.targets), evidence.group_id, FOLDS, [seed])[originals]
        # Each feature is scaled by its spread, and shrunk further if another camera moves it.
        variance, mean = torch.var_mean(evidence.features, 0, correction=0)
        changes = evidence.copies - evidence.features[evidence.copied]
        spread = variance + _SHAKINESS_WEIGHT * changes.square().sum(0) / max(1, len(changes))
        self.mean = (mean * len(evidence) + evidence.copies.sum(0)) / len(originals)
        self.scale = (spread + 1e-4).rsqrt()  # the pooling gives features a variance near 0.05
        self.energy = variance * self.scale**2

    def ridge(self, candidate: Candidate) -> _Head:
        inputs, scale = self._inputs(candidate)
        components = principal_components(inputs)
        known = torch.where(self.soft_targets.isnan(), self.soft_targets.nanmean(0).nan_to_num(), self.soft_targets)
        fit = fit_ridge(components.scores, known, self.group_id)
        weight, within = (
            scale[:, None] * components.to_inputs(fit.weight),
            partial(held_out_within, fit, known, self.group_id),
        )
        return self._calibrated(candidate, weight, fit.bias, fit.held_out, within)

    def logistic(self, candidate: Candidate) -> list[_Head]:
        """Slower than ridge, and better where classes overlap. No head if it would take long, or folds are empty."""
        inputs, scale = self._inputs(candidate)
        classes = self.soft_targets.shape[1]
        if len(inputs) * min(inputs.shape) * classes > _MOST_LOGISTIC_WORK or len(np.unique(self.fold)) < FOLDS:
            return []
        components = principal_components(inputs)
        fit = fit_linear(Examples(components.scores, self.targets), self.loss, classes, self.fold)
        assert fit.held_out_logits is not None
        weight = scale[:, None] * components.to_inputs(fit.weight.T)
        return [self._calibrated(candidate, weight, fit.bias, fit.held_out_logits)]

    def choose(self, heads: Sequence[_Head], rows: np.ndarray | None = None) -> list[_Head]:
        """The heads whose mean answers best. If shallow ones do as well alone, only those.

        With a mask of `rows`, the others take no part, not even through the fits that answer these.
        """
        answers = [(head, head.within(rows) if rows is not None and head.within else head.held_out) for head in heads]
        misfit, chosen = self._greedy(answers, rows)
        if shallow := [answer for answer in answers if answer[0].candidate.is_shallow]:
            shallow_misfit, among_shallow = self._greedy(shallow, rows)
            return among_shallow if shallow_misfit <= _SHALLOW_MAY_LOSE * misfit else chosen
        return chosen

    def graded(self, heads: Sequence[_Head], chosen: Sequence[_Head]) -> tuple[Tensor, Tensor]:
        """Logits for each fold from the ridge `heads` that the other folds choose; and the same on half the groups.

        Those `chosen` on all rows would flatter: among many heads, one fits these labels by luck.
        """
        logits = _mean([head.held_out for head in chosen])
        on_half = logits.clone()
        if len(np.unique(self.fold)) == FOLDS:
            for held in (self.fold == fold for fold in range(FOLDS)):
                logits[held] = _mean([head.held_out[held] for head in self.choose(heads, ~held)])
            is_odd = np.unique(self.group_id, return_inverse=True)[1] % 2 == 1
            for half in (is_odd, ~is_odd):
                on_half[half] = _mean([head.within(half) for head in chosen if head.within])
        return logits, on_half

    def is_misled_by_copies(self, head: _Head, unaided: "_Fitter") -> bool:
        """Where the classes are about sharpness or exposure, a changed copy no longer shows its label.

        Then the `head` cannot learn the copies, and one fitted by `unaided`, which has none, does far better.
        """
        copies = self.is_copy.numpy()
        on_images, guess = (
            self._misfits(logits, None)[0] for logits in (head.held_out, head.held_out.mean(0).expand_as(head.held_out))
        )
        if not copies.any() or self.loss.calibrated(head.held_out[copies], self.targets[copies]) < guess / 2:
            return False
        return unaided._misfits(unaided.ridge(head.candidate).held_out, None)[0] + 0.02 < _COPIES_MISLEAD * on_images

    def _misfits(self, logits: Tensor, rows: np.ndarray | None) -> tuple[float, float]:
        """The loss on the images and that on the copies, among these rows."""
        targets, is_copy = (part if rows is None else part[rows] for part in (self.soft_targets, self.is_copy))
        on_copies = float(self.loss(logits[is_copy], targets[is_copy])) if is_copy.any() else 0.0
        return float(self.loss(logits[~is_copy], targets[~is_copy])), on_copies

    def _greedy(self, answers: Sequence[tuple[_Head, Tensor]], rows: np.ndarray | None) -> tuple[float, list[_Head]]:
        """Add whichever head helps most, again and again (Caruana's ensemble selection), and keep the best blend."""
        chosen: list[_Head] = []
        total, blends, shares = torch.zeros(()), [], np.array([1 - _COPIES_SHARE, _COPIES_SHARE])
        for count in range(1, _PICKS + 1):
            misfits = [float(shares @ self._misfits((total + logits) / count, rows)) for _, logits in answers]
            head, logits = answers[int(np.argmin(misfits))]
            chosen, total = [*chosen, head], total + logits
            blends.append((min(misfits), chosen))
        return min(blends, key=lambda blend: blend[0])

    def _inputs(self, candidate: Candidate) -> tuple[Tensor, Tensor]:
        """The candidate's columns, centred and scaled to a mean squared length of 1; and each column's scale."""
        columns = candidate.columns
        scale = self.scale[columns] / self.energy[columns].sum().clamp(min=1e-6).sqrt()
        inputs = torch.cat([self.evidence.features[:, columns], self.evidence.copies[:, columns]])
        return inputs.sub_(self.mean[columns]).mul_(scale), scale

    def _calibrated(
        self,
        candidate: Candidate,
        weight: Tensor,
        bias: Tensor,
        held_out: Tensor,
        within: Callable[[np.ndarray], Tensor] | None = None,
    ) -> _Head:
        """A head on the features as they come, whose outputs are scaled into logits that can be blended."""
        outputs, targets = held_out[~self.is_copy], self.soft_targets[~self.is_copy]
        scale, offset = _platt(outputs, targets, replace(self.loss, smoothing=1 / (len(targets) + 2)))
        full = torch.zeros(len(self.mean), weight.shape[1])
        full[candidate.columns] = scale * weight
        head = _Head(candidate, full, scale * bias + offset - self.mean @ full, scale * held_out + offset)
        return replace(head, within=lambda rows: scale * within(rows) + offset) if within else head


def _platt(outputs: Tensor, targets: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
    """The scale, and each class's offset, that turn `outputs` into the likeliest logits.

    Ridge puts a rare class near 0 like any unlikely one, so only an offset can make it as unlikely as it is.
    Classes of like size get none: on few images, fitting offsets to the held-out answers would flatter them.
    """
    counts = targets.nansum(0)
    needs_offsets = loss.task.name == "multi" or bool(counts.max() > _UNEVEN * counts.min())
    low, high = np.log(_LOGIT_SCALES)
    position = torch.zeros((), requires_grad=True)
    offset = torch.zeros(outputs.shape[1], requires_grad=needs_offsets)
    centre = outputs.mean(0) if offset.requires_grad else torch.zeros(())
    solver = torch.optim.LBFGS(
        [position, offset][: 1 + offset.requires_grad],
        max_iter=25,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def scale() -> Tensor:
        return (low + (high - low) * position.sigmoid()).exp()

    def objective() -> Tensor:
        solver.zero_grad()
        misfit = loss(scale() * (outputs - centre) + offset, targets)
        misfit.backward()
        return misfit.detach()

    solver.step(objective)
    return scale().detach(), (offset - scale() * centre).detach()


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(0)
