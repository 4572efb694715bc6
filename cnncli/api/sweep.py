"""Searching for better settings, with Optuna. Trials are judged on the validation split alone."""

import json
import logging
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnncli.config import loading
from cnncli.config.data.reading import ReadingOptions
from cnncli.config.data.splits import SplitOptions
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config, Range, Sweep
from cnncli.layers.options import ConfigError
from cnncli.runs.folder import Run
from cnncli.runtime.errors import CnnError, UserError
from cnncli.support import files
from cnncli.support.progress import log, reporting
from cnncli.support.text import command
from cnncli.training.finish import finish_part
from cnncli.training.launch import DiskFull, Job, discarded_if_refused, launch
from cnncli.training.parts import open_parts
from cnncli.training.resolve import Setup, resolve
from cnncli.training.state import EpochRecord

if TYPE_CHECKING:
    import optuna

_DEFAULT_TRIALS = 20
_SPLIT_KEYS = (*(f"data.{key}" for key in (*ReadingOptions.model_fields, *SplitOptions.model_fields)), "train.seed")

Search = dict[str, list[Any] | Range]


@dataclass(frozen=True)
class Trial:
    number: int
    state: str  # complete, pruned or failed
    score: float | None  # balanced accuracy on the validation split, or mAP
    settings: dict[str, Any]  # none for trial 0, which is the config as it was given
    error: str | None


@dataclass(frozen=True)
class SweepResult:
    path: Path
    trials: list[Trial]  # the best first
    best_config: Path


def sweep(
    source: ConfigSource,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    storage: str | None = None,
    device: str = "auto",
) -> SweepResult:
    """Run trials until the config's `sweep` budget is spent.

    Args:
        source: A config or the data, as in `train`.
        out: The sweep's folder. Given again, the sweep goes on; given in several processes, they share the work.
        overrides: Settings to replace, as in `train`.
        storage: An Optuna database URL, in place of a file in the sweep's folder.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    with reporting():
        started, setup = time.monotonic(), resolve(source, loading.parse_overrides(overrides), device)
        budget, base = setup.config.sweep or Sweep(), setup.config.model_copy(update={"sweep": None})
        search = budget.search or _default_search(base)
        with setup.locating():
            _check_search(base, search)
        if storage and "://" not in storage:
            raise UserError(f"--storage takes a database URL, such as sqlite:///{storage}.")
        _ = setup.manifest  # scanned once, for all trials
        searched = setup.with_config(base.model_copy(update={"sweep": Sweep(search=search)}))
        folder = open_parts(searched, f"{setup.name}-sweep", None if out is None else Path(out), may_exist=True)
        with discarded_if_refused(folder):
            study = _open_study(folder, storage)
        most_trials = budget.trials or (None if budget.time else _DEFAULT_TRIALS)
        try:
            while most_trials is None or len(_ended_trials(study)) < most_trials:
                if budget.time and _ended_trials(study) and time.monotonic() - started > budget.time:
                    break
                _run_trial(study, folder, setup.with_config(base), search, device)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Stopped. To go on, repeat the command with {command('--out', folder)}") from None
    trials = sorted(
        _ended_trials(study), key=lambda trial: (trial.state != "complete", -(trial.score or 0), trial.number)
    )
    if trials[0].state != "complete":
        raise UserError(f"No trial finished. The first failed with: {trials[0].error}")
    best = SweepResult(folder.path, trials, folder.path / "best.yaml")
    with folder.locked(wait=60):
        files.write(best.best_config, loading.to_yaml(loading.load_config(base, trials[0].settings)))
        summary = f"best of {len(trials)} trials: {trials[0].score:.1%}"
        files.write_json(folder.result_file, {"trials": [vars(trial) for trial in trials], "summary": [summary]})
    return best


def _default_search(base: Config) -> Search:
    lowest, highest = (1e-5, 3e-3) if base.backbone else (3e-3, 0.3) if base.train.optimizer == "sgd" else (2e-4, 3e-2)
    search: Search = {
        "train.lr": Range(min=lowest, max=highest, log=True),
        "train.weight_decay": Range(min=1e-5, max=3e-3 if base.train.optimizer in ("sgd", "adam") else 0.3, log=True),
        "train.label_smoothing": Range(min=0.0, max=0.2),
        "train.batch_size": [16, 32, 64, 128],
    }
    for key in loading.flattened(loading.to_values(base)):
        if key.endswith(".dropout.rate"):
            search[key] = Range(min=0.0, max=0.6)
    return search


def _check_search(base: Config, search: Search) -> None:
    if base.data.val == 0:
        raise ConfigError("a sweep needs validation images to judge its trials by.", "data", "val")
    for key, values in search.items():
        if key in _SPLIT_KEYS:
            raise ConfigError(
                "changes the labels or the split, so trials could not be compared.", "sweep", "search", key
            )
        problems = []
        for value in values if isinstance(values, list) else (values.min, values.max):
            try:
                loading.load_config(base, {key: value})
            except UserError as error:
                problems.append(str(error).removeprefix("--set").lstrip(": "))
        # One value may be impossible, and then its trials fail alone. If all are, it is a mistake.
        if len(problems) == (len(values) if isinstance(values, list) else 2):
            raise ConfigError(problems[0], "sweep", "search", key)


def _open_study(folder: Run, url: str | None) -> "optuna.Study":
    import optuna
    from optuna.storages import JournalStorage, journal

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    file = str(folder.path / "trials.log")
    # Steps are twentieths of a trial, so that trials of any length compare.
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=6)
    with folder.locked(wait=60):  # two workers must not both create a database's tables
        try:
            storage = optuna.storages.get_storage(url) if url else None
        except Exception as error:  # SQLAlchemy and each database's driver have their own
            raise UserError(
                f"Cannot open the database in --storage: {str(error.__cause__ or error).splitlines()[0]}"
            ) from error
        storage = storage or JournalStorage(journal.JournalFileBackend(file, journal.JournalFileOpenLock(file)))
        return optuna.create_study(
            storage=storage,
            study_name=folder.path.name + folder.parts_file.read_text("ascii") if url else "sweep",
            direction="maximize",
            pruner=pruner,
            load_if_exists=True,
        )


def _ended_trials(study: "optuna.Study") -> list[Trial]:
    return [
        Trial(
            t.number,
            t.state.name.lower().replace("fail", "failed"),
            t.value,
            t.user_attrs.get("settings", {}),
            t.user_attrs.get("error"),
        )
        for t in study.trials
        if t.state.is_finished()
    ]


def _run_trial(study: "optuna.Study", folder: Run, setup: Setup[Config], search: Search, device: str) -> None:
    import optuna

    from cnncli.runs.board import write_hyperparameters

    trial, base = study.ask(), setup.config
    run = Run(folder.path / f"trial-{trial.number}")
    # Seeded for each trial, so that workers and restarts do not repeat each other's draws.
    study.sampler = optuna.samplers.TPESampler(seed=(base.train.seed + trial.number) % 2**32, n_startup_trials=6)
    # The config as given comes first. If that trial was cut off, it comes again once a few others have ended.
    ended = _ended_trials(study)
    is_baseline = not trial.number or (len(ended) > 2 and all(other.settings for other in ended))
    values = {} if is_baseline else {key: _suggest(trial, key, space) for key, space in search.items()}
    trial.set_user_attr("settings", values)
    scores: list[float] = []
    steps: set[int] = set()

    def report(record: EpochRecord, progress: float) -> None:
        scores.append(record.val_score)
        if (step := round(20 * progress)) not in steps:
            steps.add(step)
            trial.report(scores[-1], step)
        if progress < 1 and trial.should_prune():
            raise optuna.TrialPruned

    described = " ".join(f"{key}={value}" for key, value in values.items()) or "the config as given"
    try:
        with reporting(logging.ERROR if trial.number else logging.WARNING):
            job = Job(lambda _: setup.with_config(loading.load_config(base, values)), run.path, device=device)
            launch(job, partial(finish_part, splits=["val"]), report)
        if not (val := run.result.get("val")):
            raise UserError("there are no validation images.")
        score = val.get("map", val["balanced_accuracy"])
        study.tell(trial, score)
        outcome = f"{score:.1%}"
    except optuna.TrialPruned:
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        score, outcome = scores[-1], f"pruned at {scores[-1]:.1%}"
    except DiskFull:
        raise
    except CnnError as error:
        trial.set_user_attr("error", str(error))
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        log.warning(f"Trial {trial.number}: failed ({described}): {error}")
        return
    run.checkpoint_file.unlink(missing_ok=True)  # a trial is never resumed, and this is its largest file
    trained = loading.flattened(loading.to_values(loading.load_config(run.config_file)))
    write_hyperparameters(run, {key: trained.get(key, values.get(key, "")) for key in search}, score)
    log.info(f"Trial {trial.number}: {outcome} ({described})")


def _suggest(trial: "optuna.Trial", key: str, space: list[Any] | Range) -> Any:
    if isinstance(space, list):
        return json.loads(trial.suggest_categorical(key, [json.dumps(choice) for choice in space]))
    if isinstance(space.min, int) and isinstance(space.max, int):
        return trial.suggest_int(key, space.min, space.max, log=space.log)
    rounded = float(f"{trial.suggest_float(key, space.min, space.max, log=space.log):.3g}")
    return min(max(rounded, space.min), space.max)
