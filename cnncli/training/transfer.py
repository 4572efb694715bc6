"""The first stage with a backbone: each image goes through it once, and the head is fitted on the result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import itemgetter
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from cnncli.config.loading import load_config
from cnncli.config.schema import Train
from cnncli.data import splits
from cnncli.data.dataset import Dataset
from cnncli.layers import kinds
from cnncli.layers.stack import LayerPlan
from cnncli.nn.cutting import After, Before, find_cut
from cnncli.nn.device import as_images
from cnncli.nn.features import Extractor
from cnncli.nn.inference import to_device
from cnncli.nn.objective import Objective
from cnncli.runs.folder import Run
from cnncli.runtime.parallel import batched
from cnncli.scoring.metrics import score
from cnncli.support.progress import log
from cnncli.training.head import FOLDS, Examples, fit_layers, fit_linear
from cnncli.training.journal import Journal
from cnncli.training.learner import View
from cnncli.training.optimizers import rate_shares

_ENOUGH_TO_CHOOSE = 500  # validation images; with fewer, out-of-fold scores choose and validation only grades
_MOST_FOR_FOLDS = 10_000
_WHOLE_OVER_CUT = 1.4  # the cost of a backbone, beside that of its first three quarters


@dataclass(frozen=True)
class Features:
    """What the frozen part of the model makes of some images."""

    rows: np.ndarray  # sorted
    values: np.ndarray
    rest: View  # the part of the model that takes these values
    head_start: int  # the model's first module with weights of its own
    to_head: nn.Module | None  # from these values to that module's input, if they are not the same
    seconds_per_image: float  # through the whole backbone; known only under a time budget

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.rows, rows)]

    def for_head(self, rows: np.ndarray) -> Tensor:
        if self.to_head is None or not len(rows):
            return torch.from_numpy(self.take(rows))
        with torch.no_grad():
            return torch.cat([self.to_head(torch.from_numpy(self.take(np.array(part)))) for part in batched(rows, 32)])


def extract(
    model: nn.Sequential, steps: Sequence[LayerPlan], dataset: Dataset, journal: Journal, may_cut: bool
) -> Features:
    """The features of the validation images, and of as many training images as memory and time allow.

    With `may_cut` they are taken, if possible, where partial fine-tuning begins, so that it can use them too.
    """
    device, clock = next(model.buffers()).device, journal.clock
    train, val = dataset.rows["train"], dataset.rows["val"]
    memory = psutil.virtual_memory().total / 4  # not what is free, so that a resumed run decides the same
    head_start = 3 if isinstance(steps[1].layer, kinds.GlobalPool | kinds.Flatten) else 2
    trunk: nn.Module = model[:head_start]
    shape, to_head, given = steps[head_start - 2].out_shape, None, steps[0].in_shape
    rest: View = itemgetter(slice(head_start, None))
    unused: set[Tensor] = set()
    shares = rate_shares(model, journal.settings.finetune)
    cut = find_cut(model, shares, as_images(dataset.images.take(train[:2]), device)) if may_cut else None
    if cut and 4 * prod(cut[1]) * (len(train) + len(val)) <= memory:
        name, shape = cut
        unused = {weight for weight, share in shares.items() if share}
        trunk, to_head = Before(model, name), After(model[:head_start], name, given)
        rest = partial(After, cut=name, image_shape=given)
    extractor = Extractor(trunk, shape, dataset.images, device, unused)
    room, pace = int(memory / (4 * prod(shape))), 0.0
    if clock.budget:
        pace = extractor.seconds_per_image(train) * (_WHOLE_OVER_CUT if to_head else 1)
        clock.final_scoring = pace * len(dataset.rows["test"])
        if extractor.is_missing(train).any() and not journal.position.history:
            cached = int((~extractor.is_missing(np.concatenate([train, val]))).sum())
            room = min(room, cached + int(0.9 * (clock.left - clock.final_scoring) / pace))
    wanted = max(room - len(val), 10 * len(dataset.classes))
    if wanted < len(train):
        log.warning(f"The time or the memory allows fitting the head on {wanted:,} of {len(train):,} training images.")
        train = _evenly_by_class(train, dataset.labels[train], wanted)
    rows = np.sort(np.concatenate([train, val]))
    return Features(rows, extractor.features(rows), rest, head_start, to_head, pace)


def fit_head(
    model: nn.Sequential, features: Features, dataset: Dataset, objective: Objective, journal: Journal
) -> None:
    """Fit it on the CPU, and record it as epoch 0."""
    started, settings, device = time.monotonic(), journal.settings, next(model.buffers()).device
    head = model[features.head_start :].cpu().eval()
    rows = np.intersect1d(dataset.rows["train"], features.rows)
    train, val = (Examples(features.for_head(r), dataset.labels[r]) for r in (rows, dataset.rows["val"]))
    is_balanced = settings.balance != "none"  # one pass over all examples cannot sample, so it weighs
    objective = replace(
        objective,
        weights=objective.balanced(dataset.counts("train"), len(dataset.rows["train"])) if is_balanced else None,
    )
    temperature, output = None, head[-1]
    assert isinstance(output, nn.Linear)
    if not all(isinstance(layer, nn.Dropout) for layer in head[:-1]):
        fit_layers(head, objective, train, val or None)
    elif len(val) < _ENOUGH_TO_CHOOSE and _suits_folds(dataset, rows) and _is_unbiased(settings):
        fold = splits.folds(splits.strata(train.labels), dataset.group_id[rows], FOLDS, [settings.seed])
        logits = fit_linear(output, objective, train, fold)
        assert logits is not None
        temperature = objective.fit_temperature(logits, train.labels)
        scores = score(objective.probabilities(logits, temperature).numpy(), train.labels, dataset.classes)
        journal.position.out_of_fold = scores.to_json() | {"headline": scores.headline()}
    else:
        fit_linear(output, objective, train, val or None)
    with torch.no_grad():
        logits, targets = head(train.features), objective.targets(train.labels)
        training = {
            "train_loss": float(objective.loss(logits, targets)),
            "train_accuracy": float(objective.hits(logits, targets)) / len(train),
            "seconds": time.monotonic() - started,
        }
        journal.judge(model, training, head(val.features) if val else None, val.labels, temperature)
    to_device(model, device)


def _is_unbiased(settings: Train) -> bool:
    """Whether the backbone is surely as downloaded. One that was tuned on these images would flatter every fold."""
    while settings.start_from:
        earlier = Run(Path(settings.start_from))
        if (
            not earlier.config_file.exists()
            or (settings := load_config(earlier.config_file).train).finetune != "frozen"
        ):
            return False
    return True


def _suits_folds(dataset: Dataset, rows: np.ndarray) -> bool:
    """Every fold needs images, and a class needs several for any fold to learn it from the others."""
    distinct = len(np.unique(dataset.group_id[rows]))
    return len(rows) <= _MOST_FOR_FOLDS and distinct >= max(FOLDS, 2 * len(dataset.classes))


def _evenly_by_class(rows: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """So many rows, in which each class keeps its share and has at least one."""
    order = np.random.default_rng(0).permutation(len(rows))
    stratum, turn = splits.strata(labels)[order], np.zeros(len(rows))
    for kind in np.unique(stratum):
        members = stratum == kind
        turn[members] = np.arange(members.sum()) / members.sum()
    return rows[order[np.argsort(turn, kind="stable")[:count]]]
