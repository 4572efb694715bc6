"""Scoring a trained model on labelled images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnncli.config import loading
from cnncli.config.loading import Overrides
from cnncli.data.images import decode_all
from cnncli.data.manifest import SPLITS, Sample, encode, split_named
from cnncli.data.sources import TABLE_KEYS, scan
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runs.split_file import Line, read_split, read_unreadable, splits_by_content
from cnncli.runtime.errors import UserError
from cnncli.runtime.parallel import batched
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.task import Thresholds
from cnncli.scoring.evaluation import Evaluation
from cnncli.support.progress import log
from cnncli.support.text import counted
from cnncli.training.resolve import Changes, data_only

DataSource = str | os.PathLike[str] | None


def evaluate(
    data: DataSource = None,
    *,
    model: ModelSource = None,
    split: str | None = None,
    overrides: Overrides = (),
    min_confidence: float = 0.0,
    thresholds: Thresholds = None,
    tta: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Score a model on `data`, or else on its run's test split, or else on its validation split.

    The result's `scores` leave out images that the model was trained on.

    Args:
        data: A folder or table of labelled images.
        model: A run, a model file or a loaded model; by default the newest finished run.
        split: train, val or test.
        overrides: The `data.` settings that say how to read `data`.
        min_confidence: As in `Predictor.predict`, and so are `thresholds` and `tta`.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    found, changes = find_model(model, device), loading.parse_overrides(overrides)
    rules = found.card.task.rules(min_confidence, thresholds)
    if split is not None and not (split := split_named(split)):
        raise UserError("--split takes train, val or test.")
    lines = read_split(found.run) if found.run else []
    if data is not None:
        name, samples = _from_data(data, found, lines, split, changes)
    elif changes:
        raise UserError("--set says how to read DATA, and none is given.")
    elif not lines:
        raise UserError(f"{found.file} has no run's split.csv beside it. Name the images: cnn evaluate DATA.")
    else:
        name, samples = _pick([line.sample(found.card.multi_label) for line in lines], split, str(found.run))
    if not lines:
        log.info("Without its run's split.csv, there is no telling whether the model was trained on these images.")
    found.job_size = len(samples)
    evaluation = score_samples(found, samples, name, lines, tta)
    unreadable = read_unreadable(found.run, name) if found.run and data is None else {}
    return replace(evaluation, rules=rules, skipped=unreadable | evaluation.skipped)


def score_samples(
    predictor: Predictor, samples: list[Sample], name: str, lines: Sequence[Line] = (), tta: bool = False
) -> Evaluation:
    """Decode and answer the `samples`, in flat memory. `lines` of the model's split.csv tell which it trained on."""
    card, trained = predictor.card, splits_by_content(list(lines))["train"]
    encode(samples, card.task)  # refuses an unknown class before the work
    hashes = {line.path: line.hash for line in lines}
    skipped, kept, seen, changed = {}, [], [], 0

    def readable() -> Iterator[np.ndarray]:
        nonlocal changed
        for row, image in enumerate(decode_all([sample.path for sample in samples], card.preprocessing, "Scoring")):
            if image.pixels is None:
                skipped[samples[row].path] = image.error
                continue
            kept.append(samples[row])
            seen.append(image.hash in trained or image.fingerprint in trained)
            changed += hashes.get(samples[row].path, image.hash) != image.hash
            yield image.pixels

    outputs = predictor.outputs_of_all(map(np.stack, batched(readable(), predictor.engine.batch_size)), tta)
    if not kept:
        path, error = next(iter(skipped.items()))
        raise UserError(f"None of the {len(samples):,} images can be read ({path}: {error}). If they moved, name DATA.")
    if changed:
        log.warning(f"{counted(changed, 'file')} changed since the model was trained.")
    return Evaluation(name, card.task, kept, outputs, np.array(seen), skipped)


def _from_data(
    data: str | os.PathLike[str], model: Model, lines: list[Line], split: str | None, changes: Changes
) -> tuple[str, list[Sample]]:
    if wrong := [key for key in changes if key.removeprefix("data.") not in (*TABLE_KEYS, "task", "exclude")]:
        raise UserError(f"--set {wrong[0]}: here it takes only the data keys that say how to read labels.")
    given = data_only(data, {"data.task": model.card.task.name, **changes})
    options = given.config.data
    if model.run and (own := loading.load_config(model.run.config_file).data).path == options.path:
        options = options.model_copy(update={key: getattr(options, key) or getattr(own, key) for key in TABLE_KEYS})
    with given.locating():
        samples = scan(options, model.classes).labelled
    if split and all(sample.split == "train" for sample in samples) and lines:
        splits = {line.path: line.split for line in lines}  # the data has no splits but those that the run drew
        samples = [sample._replace(split=splits[sample.path]) for sample in samples if sample.path in splits]
    if not split and all(sample.split == "train" for sample in samples):
        return split_named(Path(data).name) or os.fspath(data), samples
    return _pick(samples, split, os.fspath(data))


def _pick(samples: list[Sample], split: str | None, owner: str) -> tuple[str, list[Sample]]:
    for name in (split,) if split else ("test", "val"):
        if chosen := [sample for sample in samples if sample.split == name]:
            return name, chosen
    present = [name for name in SPLITS if any(sample.split == name for sample in samples)]
    raise UserError(f"{owner} has no {split or 'test or val'} split. It has: {', '.join(present) or 'none'}.")
