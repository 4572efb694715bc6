"""Cross-validation: a run for each fold, graded on images that neither trained nor chose it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np

from cnncli.analysis.evaluate import evaluate
from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config
from cnncli.data.groups import Groups
from cnncli.data.splits import first_rows
from cnncli.runs.answers import TEST_ANSWERS, read_answers
from cnncli.runs.folder import Run
from cnncli.runs.model import Model
from cnncli.runs.split_file import read_split, recorded_groups
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.errors import UserError
from cnncli.scoring.estimate import Estimate
from cnncli.scoring.evaluation import Evaluation, model_label_notes
from cnncli.support import files
from cnncli.support.progress import log, reporting
from cnncli.support.text import command
from cnncli.training.finish import finish_part
from cnncli.training.launch import Job, discarded_if_refused, launch
from cnncli.training.parts import open_parts
from cnncli.training.resolve import Setup, resolve, resumed

_MEASURES = ("accuracy", "balanced_accuracy", "macro_f1", "map")


@dataclass(frozen=True)
class CrossValidation:
    path: Path
    folds: list[dict[str, Any]]  # each fold's scores
    pooled: Evaluation  # every image, answered by the fold that had not seen it

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.pooled, "out_of_fold")

    def spread(self) -> dict[str, dict[str, float]]:
        """Each measure's mean and standard deviation over the folds."""
        columns = {name: [fold[name] for fold in self.folds] for name in _MEASURES if name in self.folds[0]}
        return {name: {"mean": mean(values), "std": stdev(values)} for name, values in columns.items()}

    def to_json(self) -> dict[str, Any]:
        pooled = {"estimate": self.estimate.to_json(), "pooled": self.pooled.to_json(is_brief=True)}
        return {"run": str(self.path), **pooled, **self.spread(), "folds": self.folds}


def cross_validate(
    source: ConfigSource,
    folds: int = 5,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    device: str = "auto",
    resume: bool = False,
) -> CrossValidation:
    """Train on all but one part of the training and validation images, in turn, and score that part.

    Args:
        source: A config or the data, as in `train`.
        folds: How many parts.
        out: The folder for all the folds' runs. By default a new one under `runs/`.
        overrides: Settings to replace, as in `train`.
        device: auto, cpu, cuda, cuda:N or mps.
        resume: `out` may hold an unfinished cross-validation, which then goes on.
    """
    if folds < 2:
        raise UserError("--folds must be at least 2.")
    with reporting():
        folder = None if out is None else Path(out)
        changes = loading.parse_overrides(overrides)
        if resume and folder and Run(folder).parts_file.exists() and not loading.is_config(source):
            source, changes = folder, {"data.path": source, **changes}  # the stored config, not a new automatic choice
        setup = resolve(source, changes, device)
        if setup.config.train.start_from:
            raise UserError("An earlier run has trained on the folds' test images. Remove train.start_from.")
        parent = open_parts(setup, f"{setup.name}-folds", folder, may_exist=resume)
        try:
            with discarded_if_refused(parent):
                runs = [_fold(setup, parent, number, folds, device) for number in range(1, folds + 1)]
        except KeyboardInterrupt:
            again = command("cnn", "train", parent.config_file, "--folds", folds, "--resume", parent)
            raise KeyboardInterrupt(f"Stopped. Go on with:\n  {again}") from None
    result = CrossValidation(parent.path, [run.result["test"] for run in runs], _pooled(runs, device))
    summary = [f"{name} {value['mean']:.1%} +/- {value['std']:.1%}" for name, value in result.spread().items()]
    files.write_json(parent.result_file, result.to_json() | {"summary": [*result.estimate.sentences(), *summary]})
    return result


def _fold(setup: Setup[Config], parent: Run, number: int, folds: int, device: str) -> Run:
    log.info(f"Fold {number} of {folds}")
    config = setup.config.changed(data={"fold": f"{number}/{folds}"})

    def of_fold(existing: Run | None) -> Setup[Config]:
        return setup.with_config(resumed(existing, config, {}).config if existing else config)

    return launch(Job(of_fold, resume=parent.path / f"fold-{number}", device=device), finish_part)


def _pooled(runs: list[Run], device: str) -> Evaluation:
    """All the folds' test images and answers, as one evaluation."""
    card, lines, parts = Model.of_run(runs[0]).card, [], []
    for run in runs:
        lines += [line for line in read_split(run) if line.split == "test"]
        answers = read_answers(run, TEST_ANSWERS)  # folds of format 1 kept none
        parts.append((answers or evaluate(model=run, split="test", device=device)).probabilities)
    copy_id = first_rows(np.array([line.fingerprint for line in lines], "S"))
    groups = replace(Groups.none(len(lines)), group_id=copy_id, copy_id=copy_id)
    if all(line.group_id for line in lines):
        groups = recorded_groups(lines)
    samples = [line.sample(card.multi_label) for line in lines]
    outputs = {PROBABILITIES: np.concatenate(parts)}
    notes = model_label_notes([line.sample(card.multi_label) for line in read_split(runs[0])])
    return Evaluation("out-of-fold", card.task, samples, outputs, groups, notes=notes)
