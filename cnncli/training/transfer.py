"""The first stage with a backbone: each image goes through it once, and the head is fitted on the result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from torch import nn

from cnncli.data import splits
from cnncli.data.dataset import Dataset
from cnncli.layers import kinds
from cnncli.layers.stack import Step
from cnncli.model.features import Extractor
from cnncli.model.inference import to_device
from cnncli.model.objective import Objective
from cnncli.scoring.metrics import score
from cnncli.support.machine import available_memory
from cnncli.support.progress import log
from cnncli.training.head import FOLDS, Examples, fit_layers, fit_linear
from cnncli.training.journal import Journal
from cnncli.training.schedule import Clock

_ENOUGH_TO_CHOOSE = 500  # validation images; with fewer, out-of-fold scores choose and validation only grades
_MOST_FOR_FOLDS = 10_000


@dataclass(frozen=True)
class Features:
    start: int  # the first of the model's modules that takes them
    rows: np.ndarray  # sorted
    values: np.ndarray
    seconds_per_image: float

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.rows, rows)]


def extract(
    model: nn.Sequential, steps: Sequence[Step], dataset: Dataset, device: torch.device, clock: Clock
) -> Features:
    """The frozen features of the validation images, and of as many training images as memory and time allow."""
    frozen = 2 if isinstance(steps[1].layer, kinds.GlobalPool | kinds.Flatten) else 1
    shape = steps[frozen - 1].shape
    extractor = Extractor(model[: frozen + 1], shape, dataset.images, device)
    train, val = dataset.rows["train"], dataset.rows["val"]
    room, pace = int(available_memory() / 4 / (4 * prod(shape))), 0.0
    if clock.budget:
        pace = extractor.seconds_per_image(train)
        if extractor.is_missing(train).any():
            cached = int((~extractor.is_missing(np.concatenate([train, val]))).sum())
            room = min(room, cached + int(0.9 * clock.left / pace) - len(dataset.rows["test"]))
    wanted = max(room - len(val), 10 * len(dataset.classes))
    if wanted < len(train):
        log.warning(f"The time or the memory allows fitting the head on {wanted:,} of {len(train):,} training images.")
        train = _evenly_by_class(train, dataset.labels[train], wanted)
    rows = np.sort(np.concatenate([train, val]))
    return Features(frozen + 1, rows, extractor.features(rows), pace)


def fit_head(
    model: nn.Sequential, features: Features, dataset: Dataset, objective: Objective, journal: Journal
) -> None:
    """Fit it on the CPU, and record it as epoch 0."""
    started, settings, device = time.monotonic(), journal.settings, next(model.buffers()).device
    head = model[features.start :].cpu().eval()
    rows = np.intersect1d(dataset.rows["train"], features.rows)
    train, val = (Examples(torch.from_numpy(features.take(r)), dataset.labels[r]) for r in (rows, dataset.rows["val"]))
    is_balanced = settings.balance != "none"  # one pass over all examples cannot sample, so it weighs
    objective = replace(
        objective,
        weights=objective.balanced(dataset.counts("train"), len(dataset.rows["train"])) if is_balanced else None,
    )
    temperature, output = None, head[-1]
    assert isinstance(output, nn.Linear)
    if not all(isinstance(layer, nn.Dropout) for layer in head[:-1]):
        fit_layers(head, objective, train, val or None)
    elif len(val) < _ENOUGH_TO_CHOOSE and _suits_folds(dataset, rows):
        fold = splits.folds(splits.strata(train.labels), dataset.bundle[rows], FOLDS, [settings.seed])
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


def _suits_folds(dataset: Dataset, rows: np.ndarray) -> bool:
    """Every fold needs images, and a class needs several for any fold to learn it from the others."""
    distinct = len(np.unique(dataset.bundle[rows]))
    return len(rows) <= _MOST_FOR_FOLDS and distinct >= max(FOLDS, 2 * len(dataset.classes))


def _evenly_by_class(rows: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """So many rows, in which each class keeps its share and has at least one."""
    order = np.random.default_rng(0).permutation(len(rows))
    stratum, turn = splits.strata(labels)[order], np.zeros(len(rows))
    for kind in np.unique(stratum):
        members = stratum == kind
        turn[members] = np.arange(members.sum()) / members.sum()
    return rows[order[np.argsort(turn, kind="stable")[:count]]]
