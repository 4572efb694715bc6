"""Comparing two models on the same images, which neither has seen."""

import os
from dataclasses import replace

import numpy as np

from cnncli.analysis.answering import score_run
from cnncli.analysis.evaluate import samples_in
from cnncli.config import loading
from cnncli.config.loading import DataSource, Overrides
from cnncli.data.groups import Exposure
from cnncli.data.manifest import Sample, sorted_classes
from cnncli.runs.answers import read_answers
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runs.split_file import read_split
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.task import make_task
from cnncli.scoring.comparison import Comparison, in_terms_of, paired
from cnncli.scoring.evaluation import Evaluation
from cnncli.support.text import counted


def compare(
    a: ModelSource, b: ModelSource, data: DataSource | None = None, *, overrides: Overrides = (), device: str = "auto"
) -> Comparison:
    """Score two models on the same images that neither has seen, and give the paired difference: b less a.

    Args:
        a: A run, a model file or a loaded model.
        b: Another.
        data: A folder or table of labelled images. By default the runs' test images, else those that both held out.
        overrides: The `data.` settings that say how to read `data`.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    models, changes = [find_model(source, device) for source in (a, b)], loading.parse_overrides(overrides)
    names = (os.fspath(models[0].run or models[0].file), os.fspath(models[1].run or models[1].file))
    if models[0].card.multi_label != models[1].card.multi_label:
        raise UserError(f"Only one of {names[0]} and {names[1]} is multi-label, so their scores cannot be compared.")
    if data is None and changes:
        raise UserError("--set says how to read DATA, and none is given.")
    if data is None:
        name, samples, is_out_of_fold = _held_out(models)
    else:
        (name, samples), is_out_of_fold = samples_in(data, max(models, key=lambda m: len(m.classes)), changes), False
    shared = set(models[0].classes) & set(models[1].classes)
    scorable = _of_shared_classes(samples, shared, models[0].card.multi_label)
    if not scorable:
        raise UserError(f"{names[0]} and {names[1]} do not both know the class of any of these images.")

    found = [score_run(model, scorable, name, is_out_of_fold=is_out_of_fold) for model in models]
    skipped = found[0].skipped | found[1].skipped
    every = sorted_classes({*models[0].classes, *models[1].classes})
    task = make_task([c for c in every if c in shared or not models[0].card.multi_label], models[0].card.multi_label)

    def comparable(side: Evaluation) -> Evaluation:
        side = side.take(np.flatnonzero([path not in skipped for path in side.paths]))
        return replace(side, task=task, outputs=in_terms_of(task, side.probabilities, side.classes), skipped=skipped)

    notes = list(dict.fromkeys(found[0].notes + found[1].notes))
    if lone := [name for name in every if name not in shared]:
        left_out = counted(len(samples) - len(scorable), "image")
        notes.append(f"Only one model knows {listed(lone)}, which leaves out {left_out}.")
    result = paired(names, replace(comparable(found[0]), notes=tuple(notes)), comparable(found[1]))
    if result.a.exposure is not Exposure.NEW:
        raise UserError(
            "One model or the other was trained on each of these images, or on a related one. Name DATA that is new "
            "to both."
        )
    return result


def _held_out(models: list[Model]) -> tuple[str, list[Sample], bool]:
    """The runs' test images; else those that both answered out of fold; else their validation images."""
    records = [read_split(model.run) if model.run else [] for model in models]
    answers = [
        read_answers(m.run) if m.run and m.run.is_finished and "out_of_fold" in m.run.result else None for m in models
    ]
    lines = list({line.hash: line for record in reversed(records) for line in record}.values())
    splits = {
        name: {line.hash for record in records for line in record if line.split == name} for name in ("test", "val")
    }
    if answers[0] and answers[1]:
        both = np.intersect1d(answers[0].hashes, answers[1].hashes)
        splits = {"test": splits["test"], "out-of-fold": set(both.astype(str).tolist()), "val": splits["val"]}
    for name, hashes in splits.items():
        if hashes:
            chosen = [line for line in lines if line.hash in hashes]
            return name, [line.sample(models[0].card.multi_label) for line in chosen], name != "test"
    raise UserError("Neither model has a run with held-out images. Name some: cnn compare RUN RUN DATA.")


def _of_shared_classes(samples: list[Sample], shared: set[str], multi_label: bool) -> list[Sample]:
    if multi_label and shared:
        return [sample._replace(labels=tuple(name for name in sample.labels if name in shared)) for sample in samples]
    return [sample for sample in samples if shared and shared.issuperset(sample.labels)]
