"""Scoring a trained model on labelled images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnncli.config import loading
from cnncli.config.loading import DataSource, Overrides
from cnncli.data.dataset import may_score_samples
from cnncli.data.groups import Groups, find_groups
from cnncli.data.images import Decoded, decode_all, facts_of, load_images
from cnncli.data.manifest import SPLITS, Sample, encode, split_named
from cnncli.data.reading import TableSettings
from cnncli.data.signatures import are_among, for_thumbnails, is_too_small, signatures, signatures_of
from cnncli.data.sources import READING_KEYS, scan
from cnncli.runs.answers import OUT_OF_FOLD_NOTE, read_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits, read_lineage
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runs.split_file import read_split, read_unreadable, recorded_groups
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.errors import UserError
from cnncli.runtime.parallel import batched
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.task import Thresholds
from cnncli.scoring.evaluation import Evaluation
from cnncli.support.progress import log
from cnncli.support.text import counted
from cnncli.training.resolve import Changes, data_only


def evaluate(
    data: DataSource | None = None,
    *,
    model: ModelSource = None,
    split: str | None = None,
    overrides: Overrides = (),
    min_confidence: float | None = None,
    thresholds: Thresholds = None,
    tta: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Score a model on `data`, or else on its run's test split, or else on its validation split.

    The result's `scores` leave out images that the model was trained on, and those related to them.

    Args:
        data: A folder or table of labelled images, several, or arrays as `train` takes them.
        model: A run, a model file or a loaded model; by default the newest finished run.
        split: train, val or test.
        overrides: The `data.` settings that say how to read `data`.
        min_confidence: As in `Predictor.predict`, and so are `thresholds` and `tta`.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    found, changes = find_model(model, device), loading.parse_overrides(overrides)
    rules = found.rules(min_confidence, thresholds)
    if split is not None and not (split := split_named(split)):
        raise UserError("--split takes train, val or test.")
    if data is not None:
        name, samples = samples_in(data, found, changes, split)
    elif changes:
        raise UserError("--set says how to read DATA, and none is given.")
    elif not (lines := read_split(found.run) if found.run else []):
        raise UserError(f"{found.file} has no run's split.csv beside it. Name the images: cnn evaluate DATA.")
    else:
        name, samples = _pick([line.sample(found.card.multi_label) for line in lines], split, str(found.run))
    look = changes.get("data.related", True) not in (False, "false")
    evaluation = score_run(found, samples, name, tta=tta, look=look, is_out_of_fold=name == "val")
    unreadable = read_unreadable(found.run, name) if found.run and data is None else {}
    return replace(evaluation, rules=rules, skipped=unreadable | evaluation.skipped)


def score_samples(predictor: Predictor, samples: list[Sample], name: str) -> Evaluation:
    """The `predictor`'s answers on the `samples`, under this `name`, as if all were new and unrelated."""
    return _answer(predictor, samples, name, tta=False, look=False).evaluation


def score_run(
    model: Model,
    samples: list[Sample],
    name: str,
    *,
    tta: bool = False,
    look: bool = True,
    is_out_of_fold: bool = False,
) -> Evaluation:
    """A model's answers, with what its run remembers of the images.

    Args:
        model: the model.
        samples: the labelled images.
        name: what to call them.
        tta: average over the flips that training used.
        look: find related images from their pixels, unless the run was told not to.
        is_out_of_fold: answer the run's own images that it has learnt as the heads did that had not.
    """
    run, model.job_size = model.run, len(samples)
    lines = read_split(run) if run else []
    data = loading.load_config(run.config_file).data if run else None
    look = look and (data is None or data.related)
    evaluation, facts, found = _answer(model, samples, name, tta, look)
    if not (look or (data and data.group)):
        found["group"] = b""
    if not (run and lines):
        note = "Without its run's folder, there is no telling whether the model was trained on these images."
        return replace(evaluation, groups=find_groups(found), notes=(note,))

    notes, place = [], {line.hash: row for row, line in enumerate(lines)}
    hashes, recorded = found["hash"].astype(str).tolist(), {line.path: line.hash for line in lines}
    files = [(sample.path, now) for sample, now in zip(evaluation.samples, hashes, strict=True) if sample.image is None]
    if changed := sum(recorded.get(path, now) != now for path, now in files):
        notes.append(f"{counted(changed, 'file')} changed since the model was trained.")
        log.warning(notes[-1])
    if lines[0].group_id and all(now in place for now in hashes):
        # The run's own images keep the groups that it found, and so the scores that it gave.
        rows = np.array([place[now] for now in hashes])
        groups, splits = recorded_groups(lines), learnt_splits(run)
        fingerprints = np.array([line.fingerprint for line in lines])

        def knowing(splits: Sequence[str]) -> Groups:
            return groups.knowing(np.isin(fingerprints, fingerprints[[line.split in splits for line in lines]])).take(
                rows
            )

        is_fair = may_score_samples([line.sample(model.card.multi_label) for line in lines])[rows]
        evaluation = replace(evaluation, groups=knowing(splits), may_score=is_fair, notes=tuple(notes))
        if is_out_of_fold and (name != "val" or "val" in splits):
            held_out = knowing(["train"]) if name == "val" else groups.take(rows).forgetting()
            return _out_of_fold(evaluation, run, found["hash"], held_out, tta)
        return evaluation
    if not lines[0].group_id:
        notes.append("The run is from an earlier version, so images that are only related to its own count as new.")
    lineage = read_lineage(run)
    groups = find_groups(found, lineage).knowing(are_among(facts, lineage))
    return replace(evaluation, groups=groups, notes=tuple(notes))


def _out_of_fold(evaluation: Evaluation, run: Run, hashes: np.ndarray, groups: Groups, tta: bool) -> Evaluation:
    """The `evaluation` with the run's stored answers in place of its model's, if they still speak for that model."""
    answers = read_answers(run)
    if not (answers and run.is_finished and "out_of_fold" in run.result):
        return evaluation
    is_found, rows = answers.find(hashes)
    if not is_found.all():
        return evaluation
    if tta:
        raise UserError(f"--tta needs images that the model has not learnt, and {run} has learnt these. Name DATA.")
    outputs = {PROBABILITIES: answers.probabilities[rows]}
    return replace(evaluation, outputs=outputs, groups=groups, notes=(*evaluation.notes, OUT_OF_FOLD_NOTE))


class _Answered(NamedTuple):
    evaluation: Evaluation
    facts: np.ndarray  # these two have a row for each of its samples
    signatures: np.ndarray


def _answer(predictor: Predictor, samples: list[Sample], name: str, tta: bool, look: bool) -> _Answered:
    """Decode and answer the samples, holding only a few images' pixels at a time."""
    card = predictor.card
    encode(samples, card.task)  # refuses an unknown class before the work
    skipped, kept, facts, found = {}, [], [], []

    def readable() -> Iterator[Decoded]:
        decoded = decode_all([sample.source for sample in samples], card.preprocessing, "Scoring")
        for image, sample in zip(decoded, samples, strict=True):
            if image.pixels is None:
                skipped[sample.path] = image.error
            else:
                kept.append(sample)
                yield image

    def batches() -> Iterator[np.ndarray]:
        for batch in batched(readable(), predictor.engine.batch_size):
            pixels = np.stack([np.asarray(image.pixels) for image in batch])
            facts.append(facts_of(batch))
            found.append(signatures(facts[-1], [s.group for s in kept[-len(batch) :]], pixels if look else None))
            yield pixels

    outputs = predictor.outputs_of_all(batches(), tta)
    if not kept:
        path, error = next(iter(skipped.items()))
        raise UserError(f"None of the {len(samples):,} images can be read ({path}: {error}). If they moved, name DATA.")
    evaluation = Evaluation(name, card.task, kept, outputs, Groups.none(len(kept)), skipped)
    if look and is_too_small(card.preprocessing, np.concatenate(facts)):
        larger = load_images([sample.source for sample in kept], for_thumbnails(card.preprocessing))
        again = signatures_of(larger, [sample.group for sample in kept])
        again["fingerprint"] = np.concatenate(facts)["fingerprint"]
        found = [again]
    return _Answered(evaluation, np.concatenate(facts), np.concatenate(found))


def samples_in(data: DataSource, model: Model, changes: Changes, split: str | None = None) -> tuple[str, list[Sample]]:
    """A name for the images of `data` to score a `model` on, and their samples: of this `split`, or the likeliest.

    `changes` are the settings that say how to read it.
    """
    allowed = (*READING_KEYS, "task", "exclude", "group", "related")
    if wrong := [key for key in changes if key.removeprefix("data.") not in allowed]:
        raise UserError(f"--set {wrong[0]}: here it takes only the data keys that say how to read labels.")
    given = data_only(data, {"data.task": model.card.task.name, **changes})
    options, trained = given.config.data, None
    if run := model.run:
        own, table = loading.load_config(run.config_file).data, run.result.get("table") if run.is_finished else None
        trained = TableSettings(**table) if table else TableSettings.of(own)
        if own.path == options.path:
            unset = [key for key in (*READING_KEYS, "group") if key not in options.model_fields_set]
            options = options.model_copy(update={key: getattr(own, key) for key in unset})
    is_in_memory = bool(given.document.in_memory)
    with given.locating():
        samples = (
            given.scan(model.classes, options) if is_in_memory else scan(options, model.classes, trained)
        ).labelled
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "arrays" if is_in_memory else "the data"
    if not samples:
        raise UserError(f"{name} has no labelled images. `cnn predict` labels them.")
    is_whole = all(sample.split == "train" for sample in samples)
    if is_whole and not split:
        return split_named(Path(name).name) or name, samples
    if is_whole and model.run and (lines := read_split(model.run)):
        splits = {line.path: line.split for line in lines}  # the data has no splits but those that the run drew
        samples = [sample._replace(split=splits[sample.path]) for sample in samples if sample.path in splits]
    return _pick(samples, split, name)


def _pick(samples: list[Sample], split: str | None, owner: str) -> tuple[str, list[Sample]]:
    for name in (split,) if split else ("test", "val"):
        if chosen := [sample for sample in samples if sample.split == name]:
            return name, chosen
    present = [name for name in SPLITS if any(sample.split == name for sample in samples)]
    raise UserError(f"{owner} has no {split or 'test or val'} split. It has: {', '.join(present) or 'none'}.")
