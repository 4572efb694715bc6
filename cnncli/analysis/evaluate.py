"""Scoring a trained model on labelled images."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from cnncli.api.settings import given_with
from cnncli.config import loading
from cnncli.config.loading import Overrides
from cnncli.data.images import decode_all
from cnncli.data.manifest import SPLITS, Sample, encode, split_named
from cnncli.data.sources import TABLE_KEYS, scan
from cnncli.runs.opening import LARGE_JOB, ModelSource, Stored, find_model, open_engine
from cnncli.runs.split_file import Line, read_split, read_unreadable, splits_by_content
from cnncli.runtime.decision import Decider, Thresholds
from cnncli.runtime.errors import UserError
from cnncli.runtime.parallel import batched
from cnncli.runtime.predictor import Predictor
from cnncli.scoring.evaluation import Evaluation
from cnncli.support import files, machine
from cnncli.support.progress import log
from cnncli.support.text import counted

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

    `split` picks train, val or test. `overrides` holds `data.` settings for reading a table. The rest are
    as in `Predictor.predict`. The result's `scores` leave out images that the model was trained on.
    """
    stored = find_model(model)
    if split is not None and not (split := split_named(split)):
        raise UserError("--split takes train, val or test.")
    lines = read_split(stored.run) if stored.run else []
    predictor = Predictor(open_engine(stored, device))
    if data is None:
        if loading.parse_overrides(overrides):
            raise UserError("--set says how to read DATA, and none is given.")
        name, samples = _own_split(stored, lines, split, predictor.card.multi_label)
    else:
        name, samples = _from_data(data, stored, lines, split, overrides, predictor)
    if len(samples) >= LARGE_JOB and device == "auto" and machine.nvidia_gpu():
        predictor = Predictor(open_engine(stored, device, len(samples)))
    if not lines:
        log.info("Without its run's split.csv, there is no telling whether the model was trained on these images.")
    decider = Decider(predictor.card, min_confidence, thresholds)
    unreadable = read_unreadable(stored.run, name) if stored.run and data is None else {}
    return score_samples(predictor, samples, name, lines, decider, tta, unreadable)


def score_samples(
    predictor: Predictor,
    samples: list[Sample],
    name: str,
    lines: list[Line],
    decider: Decider,
    tta: bool = False,
    unreadable: dict[str, str] | None = None,
) -> Evaluation:
    card, trained = predictor.card, splits_by_content(lines)["train"]
    labels = encode(samples, card.classes, card.multi_label, "the model")
    hashes = {line.path: line.hash for line in lines}
    skipped, kept, seen, changed = dict(unreadable or {}), [], [], 0

    def readable() -> Iterator[np.ndarray]:
        nonlocal changed
        for row, image in enumerate(decode_all([sample.path for sample in samples], card.preprocessing, "Scoring")):
            if image.pixels is None:
                skipped[samples[row].path] = image.error
                continue
            kept.append(row)
            seen.append(image.hash in trained or image.fingerprint in trained)
            changed += hashes.get(samples[row].path, image.hash) != image.hash
            yield image.pixels

    batches = map(np.stack, batched(readable(), predictor.engine.batch_size))
    parts = list(predictor.engine.map(lambda pixels: predictor.probabilities(pixels, tta), batches))
    if not parts:
        path, error = next(iter(skipped.items()))
        raise UserError(f"None of the {len(samples):,} images can be read ({path}: {error}). If they moved, name DATA.")
    if changed:
        log.warning(f"{counted(changed, 'file')} changed since the model was trained.")
    probabilities, paths = np.concatenate(parts), [samples[row].path for row in kept]
    decisions = decider.decide(probabilities)
    return Evaluation(name, card.classes, paths, labels[kept], probabilities, decisions, np.array(seen), skipped)


def write_report(evaluation: Evaluation, stored: Stored, out: Path | None) -> Path:
    from cnncli.layers.summary import summarize
    from cnncli.nn.store import steps_of
    from cnncli.reports import pages

    card, run = open_engine(stored, "cpu").card, stored.run
    config = run.config_file.read_text(encoding="utf-8") if run else yaml.safe_dump({"model": card.layers})
    name, history = (run.path.name, run.history) if run else (stored.file.name, [])
    out = out or stored.folder / "evaluation.html"
    files.write(out, pages.report(name, evaluation, card, summarize(steps_of(card)), history, config))
    return out


def _own_split(stored: Stored, lines: list[Line], split: str | None, multi_label: bool) -> tuple[str, list[Sample]]:
    if not lines:
        raise UserError(f"{stored.file} has no run's split.csv beside it. Name the images: cnn evaluate DATA.")
    return _pick([line.sample(multi_label) for line in lines], split, str(stored.run))


def _from_data(
    data: str | os.PathLike[str],
    stored: Stored,
    lines: list[Line],
    split: str | None,
    overrides: Overrides,
    predictor: Predictor,
) -> tuple[str, list[Sample]]:
    card, changes = predictor.card, loading.parse_overrides(overrides)
    if wrong := [key for key in changes if key.removeprefix("data.") not in (*TABLE_KEYS, "task", "exclude")]:
        raise UserError(f"--set {wrong[0]}: here it takes only the data keys that say how to read labels.")
    given = given_with(data, {"data.task": "multi" if card.multi_label else "single"} | changes)
    options = given.config.data
    if stored.run and (own := loading.load_config(stored.run.config_file).data).path == options.path:
        options = options.model_copy(update={key: getattr(options, key) or getattr(own, key) for key in TABLE_KEYS})
    with loading.locating(given.document):
        samples = scan(options, card.classes).samples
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
