"""The first stage with a backbone: each image goes through it once, and the head is fitted on the result."""

import copy
import time
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from cnncli.config.loading import load_config
from cnncli.config.schema import Train
from cnncli.data import splits
from cnncli.data.dataset import Dataset
from cnncli.nn.cutting import Cut, find_cut
from cnncli.nn.device import as_images
from cnncli.nn.features import Extractor
from cnncli.nn.network import Network
from cnncli.runs.folder import Run
from cnncli.runtime.parallel import batched
from cnncli.scoring.metrics import score
from cnncli.support.progress import log
from cnncli.training.batches import Features
from cnncli.training.distributed import ProcessGroup
from cnncli.training.head import FOLDS, Examples, fit_linear, fit_mlp
from cnncli.training.optimizers import lr_multipliers
from cnncli.training.plan import Inputs, RunPlan
from cnncli.training.schedule import Clock
from cnncli.training.state import EpochRecord, TrainState

_ENOUGH_TO_CHOOSE = 500  # validation images; with fewer, folds choose the penalty and validation only grades
_MOST_FOR_FOLDS = 10_000
_WHOLE_OVER_CUT = 1.4  # the cost of a backbone, over that of its first three quarters
_FEW_STEPS_IN_IMAGES = 300  # the cost of the fewest steps worth taking, in forward passes


@dataclass(frozen=True)
class FittedHead:
    record: EpochRecord
    val_logits: Tensor | None
    temperature: float | None  # these two only if folds chose the penalty
    out_of_fold: dict[str, Any] | None
    leaves_time: bool  # for gradient steps


def first_stage(
    plan: RunPlan, network: Network, dataset: Dataset, state: TrainState, clock: Clock, group: ProcessGroup
) -> tuple[Features | None, FittedHead | None]:
    """The cached inputs for gradient steps, if the plan has them; and the head, unless it was fitted before."""
    needs_head = network.has_backbone and not state.history
    if not needs_head and (plan.inputs is Inputs.PIXELS or state.is_done):
        return None, None
    features = _extract(plan, network, dataset, clock, may_skip=needs_head) if group.is_main else None
    head = (
        group.from_main(lambda: _fit_head(plan, network, features, dataset, clock) if features else None)
        if needs_head
        else None
    )
    is_usable = features and (plan.inputs is Inputs.FEATURES or features.cut.module)
    return features if features and is_usable and np.isin(dataset.rows["train"], features.rows).all() else None, head


def _extract(plan: RunPlan, network: Network, dataset: Dataset, clock: Clock, may_skip: bool) -> Features:
    """The features of the validation images, and of as many training images as memory (and `may_skip`: time) allows."""
    train, val = dataset.rows["train"], dataset.rows["val"]
    memory = psutil.virtual_memory().total / 4  # not what is free, so that a resumed run decides the same
    cut, trained = Cut(network.encoded_shape), set()
    if plan.inputs is Inputs.ACTIVATIONS:
        tuned = {weight for weight, multiplier in lr_multipliers(network, plan.finetune).items() if multiplier}
        inner = find_cut(network, tuned, as_images(dataset.images.take(train[:2]), network.device))
        if inner and 4 * prod(inner.shape) * (len(train) + len(val)) <= memory:
            cut, trained = inner, tuned
    extractor = Extractor(cut.before(network), cut.shape, dataset.images, network.device, trained)
    room = int(memory / (4 * prod(cut.shape)))
    if clock.budget:
        clock.forward_pass = extractor.seconds_per_image(train) * (_WHOLE_OVER_CUT if cut.module else 1)
        clock.final_scoring = clock.forward_pass * len(dataset.rows["test"])
        if may_skip and extractor.is_missing(train).any():
            cached = int((~extractor.is_missing(np.concatenate([train, val]))).sum())
            room = min(room, cached + int(0.9 * (clock.left - clock.final_scoring) / clock.forward_pass))
    wanted = max(room - len(val), 10 * len(dataset.classes))
    if wanted < len(train):
        log.warning(f"The time or the memory allows fitting the head on {wanted:,} of {len(train):,} training images.")
        train = _stratified_sample(train, dataset.task.strata(dataset.targets[train]), wanted)
    rows = np.sort(np.concatenate([train, val]))
    return Features(cut, rows, extractor.features(rows))


@torch.no_grad()
def _examples(network: Network, features: Features, dataset: Dataset, rows: np.ndarray) -> Examples:
    to_head = features.cut.to_head(network)
    parts = [to_head(torch.from_numpy(features.take(np.array(part)))) for part in batched(rows, 32)]
    return Examples(torch.cat(parts) if parts else torch.empty(0), dataset.targets[rows])


def _fit_head(plan: RunPlan, network: Network, features: Features, dataset: Dataset, clock: Clock) -> FittedHead:
    started, settings, task = time.monotonic(), plan.config.train, dataset.task
    rows = np.intersect1d(dataset.rows["train"], features.rows)
    train, val = (_examples(network, features, dataset, part) for part in (rows, dataset.rows["val"]))
    # The fit sees all examples at once, so it weighs rare classes also where the steps will sample them.
    loss = plan.loss if settings.balance == "none" else plan.loss.balanced(dataset.targets[dataset.rows["train"]])
    head, temperature, out_of_fold = copy.deepcopy(network.head).cpu().eval(), None, None
    if not all(isinstance(layer, nn.Dropout) for layer in head.children() if layer is not head.output):
        head = fit_mlp(head, train, loss, val or None)
    else:
        uses_folds = len(val) < _ENOUGH_TO_CHOOSE and _suits_folds(dataset, rows) and _is_unbiased(settings)
        folds = (
            splits.folds(task.strata(train.targets), dataset.group_id[rows], FOLDS, [settings.seed])
            if uses_folds
            else None
        )
        fit = fit_linear(train, loss, network.output.out_features, (val or None) if folds is None else folds)
        head.get_submodule("output").load_state_dict({"weight": fit.weight, "bias": fit.bias})
        if folds is not None and fit.held_out_logits is not None:
            temperature = loss.fit_temperature(fit.held_out_logits, train.targets)
            scores = score(loss.probabilities(fit.held_out_logits, temperature).numpy(), train.targets, task)
            out_of_fold = scores.to_json() | {"headline": scores.headline()}
    network.head.load_state_dict(head.state_dict())
    with torch.no_grad():
        logits, targets, val_logits = (
            head(train.features),
            loss.soft_targets(train.targets),
            head(val.features) if val else None,
        )
    record = EpochRecord(
        epoch=0,
        train_loss=float(loss(logits, targets)),
        train_accuracy=float(loss.hits(logits, targets)) / len(train),
        seconds=time.monotonic() - started,
    )
    return FittedHead(
        record, val_logits, temperature, out_of_fold, not plan.epochs or _leaves_time(plan, dataset, clock)
    )


def _leaves_time(plan: RunPlan, dataset: Dataset, clock: Clock) -> bool:
    """Whether the budget holds the scoring and a few steps besides."""
    for_steps = 0 if plan.inputs is Inputs.FEATURES else len(dataset.rows["val"]) + _FEW_STEPS_IN_IMAGES
    if clock.left > (len(dataset.rows["test"]) + for_steps) * clock.forward_pass:
        return True
    log.warning("The time budget leaves no room for training steps, augmented or not, so the head is kept.")
    return False


def _is_unbiased(settings: Train) -> bool:
    """Whether the backbone is surely as downloaded. One that was tuned on these images would flatter every fold."""
    while settings.start_from:
        file = Run(Path(settings.start_from)).config_file
        if not file.exists() or (settings := load_config(file).train).finetune != "frozen":
            return False
    return True


def _suits_folds(dataset: Dataset, rows: np.ndarray) -> bool:
    """Every fold needs images, and a class needs several for any fold to learn it from the others."""
    distinct = len(np.unique(dataset.group_id[rows]))
    return len(rows) <= _MOST_FOR_FOLDS and distinct >= max(FOLDS, 2 * len(dataset.classes))


def _stratified_sample(rows: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """So many rows, among which each stratum keeps its share and has at least one."""
    order = np.random.default_rng(0).permutation(len(rows))
    strata, rank = strata[order], np.zeros(len(rows))
    for stratum in np.unique(strata):
        members = strata == stratum
        rank[members] = np.arange(members.sum()) / members.sum()
    return rows[order[np.argsort(rank, kind="stable")[:count]]]
