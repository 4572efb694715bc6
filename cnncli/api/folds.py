"""Cross-validation: a run for each fold, graded on images that neither trained nor chose it."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from cnncli.api.settings import settings_for
from cnncli.api.train import Request, carry_out, run_name
from cnncli.config import loading
from cnncli.config.loading import ConfigSource, Overrides
from cnncli.runs.folder import Run, claim
from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.support.progress import log, reporting
from cnncli.support.text import command
from cnncli.training.role import Role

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
    """Train on all but one of `folds` parts of the training and validation images, in turn, and score the rest.

    With `resume`, `out` may hold an unfinished cross-validation.
    """
    if folds < 2:
        raise UserError("--folds must be at least 2.")
    with reporting():
        is_begun = resume and out is not None and Run(Path(out)).parts_file.exists()
        settings = settings_for(Run(Path(out or "")).config_file if is_begun else source, overrides, device)
        if settings.config.train.start_from:
            raise UserError("An earlier run has trained on the folds' test images. Remove train.start_from.")
        name = f"{run_name(source, settings)}-folds"
        parent = Run(Path(out or "")) if is_begun else claim(name, None if out is None else Path(out))
        parent.parts_file.touch()
        files.write(parent.config_file, loading.to_yaml(settings.config))
        scores = []
        for number in range(1, folds + 1):
            log.info(f"Fold {number} of {folds}")
            fold = settings.config.changed(data={"fold": f"{number}/{folds}"})
            try:
                run = carry_out(Request(fold, resume=parent.path / f"fold-{number}", device=device, role=Role(True)))
            except KeyboardInterrupt:
                again = command("cnn", "train", parent.config_file, "--folds", folds, "--resume", parent)
                raise KeyboardInterrupt(f"Stopped. Go on with:\n  {again}") from None
            scores.append(run.result["test"])
    result = CrossValidation(parent.path, scores)
    summary = [f"{name} {value['mean']:.1%} +/- {value['std']:.1%}" for name, value in result.spread().items()]
    files.write_json(parent.result_file, result.to_json() | {"summary": summary})
    return result
