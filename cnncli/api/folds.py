"""Cross-validation: a run for each fold, graded on images that neither trained nor chose it."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.config.schema import Config
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError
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

    def spread(self) -> dict[str, dict[str, float]]:
        """Each measure's mean and standard deviation over the folds."""
        columns = {name: [fold[name] for fold in self.folds] for name in _MEASURES if name in self.folds[0]}
        return {name: {"mean": mean(values), "std": stdev(values)} for name, values in columns.items()}

    def to_json(self) -> dict[str, Any]:
        return {"run": str(self.path), **self.spread(), "folds": self.folds}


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
            source, changes = Run(folder).config_file, {"data.path": source, **changes}  # as it was chosen then
        setup = resolve(source, changes, device)
        if setup.config.train.start_from:
            raise UserError("An earlier run has trained on the folds' test images. Remove train.start_from.")
        parent = open_parts(setup, f"{setup.name}-folds", folder, may_exist=resume)
        try:
            with discarded_if_refused(parent):
                scores = [_fold(setup, parent, number, folds, device).result["test"] for number in range(1, folds + 1)]
        except KeyboardInterrupt:
            again = command("cnn", "train", parent.config_file, "--folds", folds, "--resume", parent)
            raise KeyboardInterrupt(f"Stopped. Go on with:\n  {again}") from None
    result = CrossValidation(parent.path, scores)
    summary = [f"{name} {value['mean']:.1%} +/- {value['std']:.1%}" for name, value in result.spread().items()]
    files.write_json(parent.result_file, result.to_json() | {"summary": summary})
    return result


def _fold(setup: Setup[Config], parent: Run, number: int, folds: int, device: str) -> Run:
    log.info(f"Fold {number} of {folds}")
    config = setup.config.changed(data={"fold": f"{number}/{folds}"})

    def of_fold(existing: Run | None) -> Setup[Config]:
        return setup.with_config(resumed(existing, config, {}).config if existing else config)

    return launch(Job(of_fold, resume=parent.path / f"fold-{number}", device=device), finish_part)
