"""Scoring a trained model on labelled images."""

import os
from dataclasses import replace
from pathlib import Path

from cnncli.analysis.answering import answer, score_run
from cnncli.config import loading
from cnncli.config.loading import DataSource, Overrides
from cnncli.data.manifest import SPLITS, Sample, split_named
from cnncli.data.reading import TableSettings
from cnncli.data.sources import READING_KEYS, scan
from cnncli.runs.lineage import was_trained_in_memory
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runs.split_file import read_split, read_unreadable
from cnncli.runtime.errors import UserError
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.task import Thresholds
from cnncli.scoring.evaluation import Evaluation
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
    elif found.run and was_trained_in_memory(found.run):
        raise UserError(f"{found.run} was trained on data in memory. Give the images to score, or read its `result`.")
    else:
        name, samples = _pick([line.sample(found.card.multi_label) for line in lines], split, str(found.run))
    look = changes.get("data.related", True) not in (False, "false")
    evaluation = score_run(found, samples, name, tta=tta, look=look, is_out_of_fold=name == "val")
    unreadable = read_unreadable(found.run, name) if found.run and data is None else {}
    return replace(evaluation, rules=rules, skipped=unreadable | evaluation.skipped)


def score_samples(predictor: Predictor, samples: list[Sample], name: str) -> Evaluation:
    """The `predictor`'s answers on the `samples`, under this `name`, as if all were new and unrelated."""
    return answer(predictor, samples, name, tta=False, look=False).evaluation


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
    if model.run and not (own.related and options.related) and not options.group:
        samples = [sample._replace(group=None) for sample in samples]  # they are only guesses
    is_whole = all(sample.split == "train" for sample in samples)
    if is_whole and not split:
        return split_named(Path(name).name) or name, samples
    if is_whole and not is_in_memory and model.run and (lines := read_split(model.run)):
        splits = {line.path: line.split for line in lines}  # the data has no splits but those that the run drew
        samples = [sample._replace(split=splits[sample.path]) for sample in samples if sample.path in splits]
    return _pick(samples, split, name)


def _pick(samples: list[Sample], split: str | None, owner: str) -> tuple[str, list[Sample]]:
    for name in (split,) if split else ("test", "val"):
        if chosen := [sample for sample in samples if sample.split == name]:
            return name, chosen
    present = [name for name in SPLITS if any(sample.split == name for sample in samples)]
    raise UserError(f"{owner} has no {split or 'test or val'} split. It has: {', '.join(present) or 'none'}.")
