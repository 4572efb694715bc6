"""Runs side by side."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cnncli.config import loading
from cnncli.runs.folder import RUNS, Run, find_runs
from cnncli.runtime.errors import UserError
from cnncli.scoring.estimate import Estimate


@dataclass(frozen=True)
class RunRow:
    run: str
    state: str  # finished, running, stopped or damaged
    epochs: int
    seconds: float
    estimate: Estimate | None  # None until it is finished, and for runs of format 1
    val: float | None  # accuracy, or mAP
    test: float | None
    settings: dict[str, Any]  # those in which the runs differ

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"estimate": self.estimate and self.estimate.to_json()}


def list_runs(folder: str | os.PathLike[str] = RUNS) -> list[RunRow]:
    """The runs under `folder`, the oldest first."""
    if Path(folder) != RUNS and not Path(folder).is_dir():
        raise UserError(f"{folder} is not a folder.")
    rows = [_row(run) for run in sorted(find_runs(Path(folder)), key=lambda run: run.config_file.stat().st_mtime)]
    known = [row.settings for row in rows if row.settings]
    shared = {key for key in (known[0] if known else ()) if all(other.get(key) == known[0][key] for other in known)}
    return [replace(row, settings={k: v for k, v in row.settings.items() if k not in shared}) for row in rows]


def _row(run: Run) -> RunRow:
    try:
        config, history = loading.load_config(run.config_file), run.history
        result = run.result if run.is_finished else {}
    except (UserError, ValueError):
        return RunRow(str(run), "damaged", 0, 0, None, None, None, {})
    scores = {
        split: result[split].get("map", result[split]["accuracy"]) for split in ("val", "test") if split in result
    }
    so_far = [line.get("val_map", line["val_accuracy"]) for line in history if line["val_accuracy"] is not None]
    settings = loading.flattened(loading.to_values(config))
    return RunRow(
        str(run),
        "finished" if result else "running" if _is_locked(run) else "stopped",
        history[-1]["epoch"] if history else 0,
        result.get("seconds", sum(line["seconds"] for line in history)),
        Estimate.from_result(result),
        scores.get("val", max(so_far, default=None)),
        scores.get("test"),
        settings,
    )


def _is_locked(run: Run) -> bool:
    try:
        with run.locked(wait=0):
            return False
    except UserError:
        return True
    except OSError:  # a folder that we may only read
        return False
