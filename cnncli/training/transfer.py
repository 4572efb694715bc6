"""The first stage with a backbone: each image goes through it once, and the head is fitted on the result."""

import copy
import time
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.config.defaults import MOST_CLASSES_TO_SEARCH
from cnncli.config.loading import load_config
from cnncli.config.schema import Train
from cnncli.data.dataset import Dataset
from cnncli.data.origins import Origin
from cnncli.layers.pretrained import Pretrained
from cnncli.nn import cameras
from cnncli.nn.cutting import Cut, find_cut
from cnncli.nn.device import as_images, to_device
from cnncli.nn.features import Extractor, fit_pooling
from cnncli.nn.losses import Loss
from cnncli.nn.network import Network, plan_layers
from cnncli.runs.answers import Answers
from cnncli.runs.folder import Run
from cnncli.runtime.parallel import batched
from cnncli.support import machine
from cnncli.support.progress import log
from cnncli.training.batches import Features
from cnncli.training.blend import Evidence
from cnncli.training.candidates import candidates_for, narrow, narrowed
from cnncli.training.distributed import ProcessGroup
from cnncli.training.head import FOLDS, Examples, fit_discriminant, fit_linear, fit_mlp
from cnncli.training.optimizers import lr_multipliers
from cnncli.training.plan import Inputs, RunPlan, with_backbone
from cnncli.training.probe import Probe, fit_probe
from cnncli.training.schedule import Clock
from cnncli.training.state import EpochRecord, TrainState

_ENOUGH_TO_CHOOSE = 500  # validation images; with fewer, held-out groups of the training images choose and grade
_MOST_FOR_FOLDS = 10_000
_WHOLE_OVER_CUT = 1.4  # the cost of a backbone, over that of its first three quarters
_FEW_STEPS_IN_IMAGES = 300  # the cost of the fewest steps worth taking, in forward passes
_WORKING_COPIES = 3  # of the features, that fitting a blend holds at once


@dataclass(frozen=True)
class FittedHead:
    record: EpochRecord
    val_logits: Tensor | None  # held out, even if the head was fitted on the validation images
    temperature: float | None  # these two only if held-out groups graded the head
    answers: Answers | None
    leaves_time: bool  # for gradient steps
    backbone: Pretrained  # with no option left at `auto`


@dataclass(frozen=True)
class FirstStage:
    plan: RunPlan  # these two without the blocks and poolings that `auto` did not choose
    network: Network
    features: Features | None = None  # the cached inputs for gradient steps, if the plan has them
    head: FittedHead | None = None  # unless it was fitted before


def first_stage(
    plan: RunPlan,
    network: Network,
    dataset: Dataset,
    state: TrainState,
    clock: Clock,
    group: ProcessGroup,
    is_new: bool,
) -> FirstStage:
    """Fit the head of a `network` with a backbone, unless the `state` shows that done, within the `clock`'s budget.

    If the network `is_new`, and not an earlier run's, the statistics of its pooling are fitted first.
    """
    needs_head = network.has_backbone and not state.history
    if not needs_head and (plan.inputs is Inputs.PIXELS or state.is_done):
        return FirstStage(plan, network)
    if group.is_main and needs_head and is_new and network.backbone.pools:
        fit_pooling(network, dataset.images, _rows_for_head(plan, dataset))
    features = _extract(plan, network, dataset, clock, may_skip=needs_head) if group.is_main else None
    head = None
    if needs_head:
        head = group.from_main(lambda: _fit_head(plan, network, features, dataset, clock) if features else None)
    if head and head.backbone != plan.config.backbone:
        plan = with_backbone(plan, head.backbone, dataset)
        network, features = _keep_chosen(plan, network, features, dataset)
    is_usable = features and (plan.inputs is Inputs.FEATURES or features.cut.module)
    is_whole = features and np.isin(dataset.rows["train"], features.rows).all()
    return FirstStage(plan, network, features if is_usable and is_whole else None, head)


def _rows_for_head(plan: RunPlan, dataset: Dataset) -> np.ndarray:
    """The training rows; and the validation rows if they are few, were split off by us, and no epochs need them."""
    train, val, backbone = dataset.rows["train"], dataset.rows["val"], plan.config.backbone
    both = np.union1d(train, val)
    is_ours = all(dataset.samples[row].split == "train" for row in val) and _is_checked(dataset, val).all()
    may_join = backbone and backbone.is_pooled and not plan.epochs and is_ours
    return both if may_join and _is_graded_out_of_fold(plan, dataset, both) else train


def _extract(plan: RunPlan, network: Network, dataset: Dataset, clock: Clock, may_skip: bool) -> Features:
    """The features of the validation images, and of as many training images as memory (and `may_skip`: time) allows."""
    train, val, is_pooled = dataset.rows["train"], dataset.rows["val"], bool(network.backbone.pools)
    memory = machine.memory().total / 4  # not what is free, so that a resumed run decides the same
    cut, trained = Cut(network.encoded_shape), set()
    if plan.inputs is Inputs.ACTIVATIONS:
        tuned = {weight for weight, multiplier in lr_multipliers(network, plan.finetune).items() if multiplier}
        inner = find_cut(network, tuned, as_images(dataset.images.take(train[:2]), network.device))
        if inner and 4 * prod(inner.shape) * (len(train) + len(val)) <= memory:
            cut, trained = inner, tuned
    precision = plan.config.train.precision
    extractor = Extractor(cut.before(network), cut.shape, dataset.images, network.device, trained, precision)
    room = int(memory / (4 * prod(cut.shape) * (_WORKING_COPIES if is_pooled else 1)))
    if clock.budget:
        clock.forward_pass = extractor.seconds_per_image(train) * (_WHOLE_OVER_CUT if cut.module else 1)
        # The test images are scored in full precision, which takes about twice as long as bf16.
        clock.final_scoring = clock.forward_pass * len(dataset.rows["test"]) * (1 + (extractor.precision != "fp32"))
        if may_skip and extractor.is_missing(train).any():
            cached = int((~extractor.is_missing(np.concatenate([train, val]))).sum())
            per_image = clock.forward_pass * (1 + cameras.COPIED_SHARE * is_pooled)
            room = min(room, cached + int(0.9 * (clock.left - clock.final_scoring) / per_image))
    wanted = max(room - len(val), 10 * len(dataset.classes))
    if wanted < len(train):
        log.warning(f"The time or the memory allows fitting the head on {wanted:,} of {len(train):,} training images.")
        train = _stratified_sample(train, dataset.task.strata(dataset.targets[train]), wanted)
    rows = np.sort(np.concatenate([train, val]))
    features = Features(cut, rows, extractor.features(rows))
    if not (is_pooled and may_skip):
        return features
    fitted = np.intersect1d(_rows_for_head(plan, dataset), rows)
    copied = fitted[cameras.copied(dataset.images, fitted)]
    return replace(features, copies=Features(cut, copied, extractor.of_copies(copied)))


def _keep_chosen(
    plan: RunPlan, network: Network, features: Features | None, dataset: Dataset
) -> tuple[Network, Features | None]:
    """The network of the settled `plan`, and its `features`, which are cached for whatever grows from this run."""
    config, device = plan.config, network.device
    kept, columns = narrow(network, plan_layers(config.model, config.input_shape, dataset.task))
    to_device(kept, device).eval()
    if features is None:
        return kept, None
    cut = Cut(kept.encoded_shape)
    extractor = Extractor(kept.encoder, cut.shape, dataset.images, device, precision=config.train.precision)
    copies = features.copies and Features(cut, features.copies.rows, features.copies.values[:, columns])
    features = Features(cut, features.rows, features.values[:, columns], copies)
    extractor.store(features.rows, features.values)
    if copies:
        extractor.store(copies.rows, copies.values, are_copies=True)
    return kept, features


@torch.no_grad()
def _examples(network: Network, features: Features, dataset: Dataset, rows: np.ndarray) -> Examples:
    to_head = features.cut.to_head(network)
    parts = [to_head(torch.from_numpy(features.take(np.array(part)))) for part in batched(rows, 32)]
    return Examples(torch.cat(parts) if parts else torch.empty(0), dataset.targets[rows])


def _fit_head(plan: RunPlan, network: Network, features: Features, dataset: Dataset, clock: Clock) -> FittedHead:
    started, settings, layer = time.monotonic(), plan.config.train, plan.config.backbone
    assert layer
    head = copy.deepcopy(network.head).cpu().eval()
    is_linear = isinstance(head.output, nn.Linear) and all(
        isinstance(module, nn.Dropout) for module in head.children() if module is not head.output
    )
    rows = np.intersect1d(_rows_for_head(plan, dataset) if is_linear else dataset.rows["train"], features.rows)
    train, val = (_examples(network, features, dataset, part) for part in (rows, dataset.rows["val"]))
    includes_val = bool(np.isin(dataset.rows["val"], rows).any())
    is_graded = is_linear and (includes_val or _is_graded_out_of_fold(plan, dataset, rows))
    # The fit sees all examples at once, so it weighs rare classes also where the steps will sample them.
    loss = plan.loss if settings.balance == "none" else plan.loss.balanced(dataset.targets[rows])
    probe, candidates = None, candidates_for(network.backbone) if features.copies else []
    is_checked = _is_checked(dataset, rows) if is_graded else np.ones(len(rows), bool)
    if not is_linear:
        head = fit_mlp(head, train, loss, val or None)
    elif is_graded or candidates:
        evidence = _evidence(train, features.copies, dataset.group_id[rows], rows)
        probe = fit_probe(evidence, is_checked, candidates, loss, network.output.out_features, settings.seed)
        set_output(head, probe.weight, probe.bias)
    else:
        units, held_out = network.output.out_features, val or None
        is_wide = units > MOST_CLASSES_TO_SEARCH and not plan.card.multi_label
        fit = fit_discriminant(train, loss, held_out) if is_wide else fit_linear(train, loss, units, held_out)
        set_output(head, fit.weight, fit.bias)
    network.head.load_state_dict(head.state_dict())
    with torch.no_grad():
        val_logits = head(val.features) if val else None
    graded = probe if is_graded else None
    if graded and includes_val:
        val_logits = graded.held_out_logits[np.searchsorted(rows[is_checked], dataset.rows["val"])]
    return FittedHead(
        record=_record(head, train, loss, time.monotonic() - started),
        val_logits=val_logits,
        temperature=graded.temperature if graded else None,
        answers=_answers(graded, loss, dataset.images.facts["hash"][rows[is_checked]], includes_val)
        if graded
        else None,
        leaves_time=not plan.epochs or _leaves_time(plan, dataset, clock),
        backbone=narrowed(layer, probe.slots if probe else network.backbone.slots) if layer.is_pooled else layer,
    )


def _evidence(train: Examples, copies: Features | None, group_id: np.ndarray, rows: np.ndarray) -> Evidence:
    if copies is None:
        return Evidence(train.features, train.targets, group_id, train.features[:0], rows[:0])
    copied = np.searchsorted(rows, copies.rows)
    return Evidence(train.features, train.targets, group_id, torch.tensor(copies.values), copied)


def _answers(probe: Probe, loss: Loss, hashes: np.ndarray, includes_val: bool) -> Answers:
    on_half = None if probe.logits_on_half is None else loss.probabilities(probe.logits_on_half).numpy()
    return Answers(hashes, loss.probabilities(probe.held_out_logits, probe.temperature).numpy(), on_half, includes_val)


def _is_checked(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    return np.array([dataset.samples[row].origin is not Origin.MODEL for row in rows], bool)


def set_output(head: nn.Sequential, weight: Tensor, bias: Tensor) -> None:
    output = head.get_submodule("output")
    if len(bias) > len(output.get_parameter("bias")):  # one logistic unit is the difference of two classes' logits
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    output.load_state_dict({"weight": weight, "bias": bias})


@torch.no_grad()
def _record(head: nn.Module, train: Examples, loss: Loss, seconds: float) -> EpochRecord:
    total = hits = 0.0
    for rows in map(np.array, batched(range(len(train)), 1024)):  # all logits at once may not fit the memory
        logits, soft_targets = head(train.features[rows]), loss.soft_targets(train.targets[rows])
        total, hits = (
            total + float(loss(logits, soft_targets)) * len(rows),
            hits + float(loss.hits(logits, soft_targets)),
        )
    return EpochRecord(epoch=0, train_loss=total / len(train), train_accuracy=hits / len(train), seconds=seconds)


def _is_graded_out_of_fold(plan: RunPlan, dataset: Dataset, rows: np.ndarray) -> bool:
    """Every fold needs images, and a class needs several for any fold to learn it from the others."""
    groups = np.unique(dataset.group_id[rows[_is_checked(dataset, rows)]])
    has_groups = len(groups) >= max(FOLDS, 2 * len(dataset.classes))
    is_small = len(dataset.rows["val"]) < _ENOUGH_TO_CHOOSE and len(rows) <= _MOST_FOR_FOLDS
    return has_groups and is_small and _is_unbiased(plan.config.train)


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


def _stratified_sample(rows: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """So many rows, among which each stratum keeps its share and has at least one."""
    order = np.random.default_rng(0).permutation(len(rows))
    strata, rank = strata[order], np.zeros(len(rows))
    for stratum in np.unique(strata):
        members = strata == stratum
        rank[members] = np.arange(members.sum()) / members.sum()
    return rows[order[np.argsort(rank, kind="stable")[:count]]]
