"""Distillation: what a student takes over from its teacher, and the teacher's answers that it learns from.

The teacher answers each image once, and the student's run keeps the answers. So the steps cost no more than without
a teacher, and a run can be resumed when its teacher is gone.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cnncli.config.loading import load_config
from cnncli.config.schema import Config
from cnncli.data.dataset import Dataset, Earlier, training_task
from cnncli.data.images import load_images
from cnncli.data.manifest import SPLITS, Manifest, encode
from cnncli.data.signatures import are_among
from cnncli.data.unlabelled import unlabelled_samples, with_unlabelled
from cnncli.layers.options import ConfigError
from cnncli.nn.features import Extractor
from cnncli.nn.losses import SOFTENING, loss_for
from cnncli.nn.network import Network
from cnncli.runs.answers import Answers, read_answers, write_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits, read_earlier
from cnncli.runs.model import Model
from cnncli.runtime.card import Card
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.parallel import batched
from cnncli.runtime.task import Task
from cnncli.support.progress import log
from cnncli.support.text import counted
from cnncli.training import side_by_side
from cnncli.training.batches import BatchLoader
from cnncli.training.blend import Evidence, fit_blend
from cnncli.training.candidates import candidates_for
from cnncli.training.distributed import ProcessGroup
from cnncli.training.schedule import Clock
from cnncli.training.transfer import set_output

TEACHER_ANSWERS = "teacher.npz"

_SHARE_OF_BUDGET = 1 / 3  # the most of a time budget that the teacher's answers take
_ANSWERED_TOGETHER = 4096  # images whose features are held at once


@dataclass(frozen=True)
class Lessons:
    dataset: Dataset  # with the unlabelled images among its training rows, each labelled by the teacher
    softened: np.ndarray  # the teacher's probabilities for each row, or the labels where it gave none
    unlabelled: np.ndarray  # the signatures of those images

    def given_by(self, loader: BatchLoader) -> BatchLoader:
        """The run's `loader`, for these lessons. Any cached features are of the labelled images alone."""
        features = None if len(self.unlabelled) else loader.features
        return replace(loader, dataset=self.dataset, features=features, softened=self.softened)

    def remembered_in(self, dataset: Dataset) -> Dataset:
        """The run's own `dataset`, whose record of what was seen now holds the unlabelled images too."""
        new = self.unlabelled[~are_among(self.unlabelled, dataset.ancestors)]
        return replace(dataset, ancestors=np.concatenate([dataset.ancestors, new]))


def inherited(config: Config, manifest: Manifest, earlier: Earlier) -> tuple[Card, Earlier]:
    """The teacher's card; and its classes, splits and lineage, joined with those of any `earlier` run.

    Refuses a `manifest` that the teacher of this `config` cannot answer for.
    """
    teacher, task = _teacher(config), training_task(manifest)
    if not teacher.layers:
        raise UserError(f"{teacher.folder} holds a user's own module, and so cannot be a teacher.")
    if config.data.fold:
        raise ConfigError(
            "has been trained on the folds' test images, so their scores would flatter.", "train", "teacher"
        )
    if teacher.card.multi_label != manifest.multi_label:
        raise UserError(
            f"Of the teacher and the data, only the {'data' if manifest.multi_label else 'teacher'} is multi-label."
        )
    if unknown := [name for name in task.classes if name not in teacher.classes]:
        raise UserError(
            f"The teacher does not know {listed(unknown)}. Grow it first: cnn train DATA --from {teacher.folder}"
        )
    own = read_earlier(Run(teacher.folder), teacher.classes, is_resumed=False, with_head=not _needs_new_head(config))
    return teacher.card, Earlier(
        list(dict.fromkeys([*(name for name in earlier.classes if name in own.classes), *own.classes])),
        {split: {*own.splits[split], *earlier.splits.get(split, ())} for split in SPLITS},
        np.concatenate([earlier.ancestors, own.ancestors[~are_among(own.ancestors, earlier.ancestors)]]),
    )


def lessons_for(
    run: Run, config: Config, manifest: Manifest, dataset: Dataset, clock: Clock, group: ProcessGroup, is_resumed: bool
) -> Lessons:
    """What the student in this `run` learns. Unless it `is_resumed`, the teacher is asked, within the budget."""
    pool, unlabelled = with_unlabelled(dataset, unlabelled_samples(manifest, config.data), config.data)
    rows = np.concatenate([dataset.rows["train"], group.from_main(lambda: unlabelled)])

    def answers_of_run() -> Answers:
        if not is_resumed:
            labelled = dataset.rows["train"] if _needs_new_head(config) else None
            write_answers(run, _ask(_teacher(config), pool, rows, labelled, clock, group.device), TEACHER_ANSWERS)
        if not (stored := read_answers(run, TEACHER_ANSWERS)):
            raise UserError(f"{run} has lost {TEACHER_ANSWERS}. Go on from its model with `cnn train --from {run}`.")
        return stored

    answers, hashes = group.from_main(answers_of_run), pool.images.facts["hash"]
    if gone := len(np.setdiff1d(answers.hashes, hashes[rows])):
        raise UserError(
            f"{counted(gone, 'unlabelled image')} that {run} started with cannot be found. Restore them, or name "
            "their folder in data.unlabelled."
        )
    is_answered, places = answers.find(hashes[rows])
    softened = loss_for(pool.task).soft_targets(pool.targets).numpy()
    softened[rows[is_answered]] = answers.probabilities[places]
    unlabelled = rows[is_answered & (rows >= len(dataset.samples))]
    targets = pool.targets.copy()
    targets[unlabelled] = pool.task.decide(softened[unlabelled], pool.task.rules())
    training = np.concatenate([dataset.rows["train"], unlabelled])
    log.info(
        f"Learning from the teacher's answers on {is_answered.sum():,} images, {len(unlabelled):,} without a label."
    )
    pool = replace(pool, targets=targets, rows=dataset.rows | {"train": training})
    return Lessons(pool, softened, pool.signatures[unlabelled])


def _teacher(config: Config) -> Model:
    assert config.train.teacher
    return Model.of_run(Run(Path(config.train.teacher)), "cpu")


def _needs_new_head(config: Config) -> bool:
    """Whether the teacher's head has learnt the student's validation images, and so would give them away."""
    teacher = Run(_teacher(config).folder)
    return "val" in learnt_splits(teacher) and load_config(teacher.config_file).data.paths == config.data.paths


def _fit_head_anew(network: Network, extractor: Extractor, pool: Dataset, rows: np.ndarray, task: Task) -> None:
    """Give the teacher's `network`, for its `task`, a head that has learnt only these rows."""
    features = torch.tensor(extractor.features(rows))
    targets = encode([pool.samples[row] for row in rows], task)
    evidence = Evidence(features, targets, pool.group_id[rows], features[:0], rows[:0])
    blend = fit_blend(evidence, candidates_for(network.backbone), loss_for(task))
    set_output(network.head, blend.weight, blend.bias)


def _ask(
    teacher: Model, pool: Dataset, rows: np.ndarray, labelled: np.ndarray | None, clock: Clock, device: torch.device
) -> Answers:
    """The teacher's softened probabilities for these rows, or for the first of them if time is short.

    Given `labelled` rows, a head that is fitted on those answers in place of its own.
    """
    network, images = teacher.network, load_images(pool.images.sources, teacher.card.preprocessing)
    rows = np.setdiff1d(rows, list(images.errors), assume_unique=True)
    if not len(rows):
        raise UserError(f"The teacher can read none of the training images: {next(iter(images.errors.values()))}")
    # The features of a teacher with a frozen backbone are in the cache since its own training.
    extractor = Extractor(network.encoder, network.encoded_shape, images, device)
    if clock.budget:
        seconds = extractor.seconds_per_image(rows)
        clock.budget -= side_by_side.seconds_needed(teacher, pool, seconds)
        is_missing = extractor.is_missing(rows)
        is_affordable = ~is_missing | (np.cumsum(is_missing) <= max(1, _SHARE_OF_BUDGET * clock.left / seconds))
        if not is_affordable.all():
            log.warning(f"The time allows asking the teacher about {is_affordable.sum():,} of {len(rows):,} images.")
        rows = rows[is_affordable]
    temperature = teacher.card.temperature
    if labelled is not None:
        _fit_head_anew(network, extractor, pool, np.intersect1d(labelled, rows), teacher.card.task)
        temperature = 1.0  # a blend is calibrated
    head, loss, parts = network.head.to(device).eval().requires_grad_(False), loss_for(teacher.card.task), []
    for part in batched(rows, _ANSWERED_TOGETHER):
        logits = head(torch.tensor(extractor.features(np.array(part)), device=device))
        parts.append(loss.probabilities(logits, SOFTENING * temperature).cpu().numpy())
    columns = [teacher.classes.index(name) for name in pool.classes]
    return Answers(pool.images.facts["hash"][rows], np.concatenate(parts)[:, columns])
