"""Runs side by side."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cnncli.config import loading
from cnncli.runs.folder import RUNS, Run, find_runs
from cnncli.runtime.errors import UserError, listed
from cnncli.scoring.display import Displayed
from cnncli.scoring.estimate import Estimate
from cnncli.support.text import duration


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


class RunList(list[RunRow], Displayed):
    def sentences(self) -> list[str]:
        """The estimates' qualifiers, as footnotes to the table."""
        return [f"[{number}] {note}" for number, note in enumerate(self._notes(), 1)]

    def table(self) -> list[list[object]]:
        rows: list[list[object]] = [
            ["run", "state", "estimate", "95% interval", "images", "epochs", "time", "settings that differ"]
        ]
        for row in self:
            settings = listed((f"{key}={value}" for key, value in row.settings.items()), 6)
            rows.append([row.run, row.state, *self._estimate(row), row.epochs, duration(row.seconds), settings])
        return rows

    def _notes(self) -> list[str]:
        return list(dict.fromkeys(note for row in self if row.estimate for note in row.estimate.qualifiers))

    def _estimate(self, row: RunRow) -> list[str]:
        if found := row.estimate:
            marks = "".join(f" [{self._notes().index(note) + 1}]" for note in found.qualifiers)
            return [found.written(found.value), found.span, f"{found.images:,} {found.source.replace('_', '-')}{marks}"]
        # It is unfinished, or of format 1, which did not look for related images.
        name, value = ("val", row.val) if row.test is None else ("test", row.test)
        return ["", "", ""] if value is None else [f"({value:.1%})", "", name]


def list_runs(folder: str | os.PathLike[str] = RUNS) -> RunList:
    """The runs under `folder`, the oldest first."""
    if Path(folder) != RUNS and not Path(folder).is_dir():
        raise UserError(f"{folder} is not a folder.")
    rows = [_row(run) for run in sorted(find_runs(Path(folder)), key=lambda run: run.config_file.stat().st_mtime)]
    known = [row.settings for row in rows if row.settings]
    shared = {key for key in (known[0] if known else ()) if all(other.get(key) == known[0][key] for other in known)}
    return RunList(replace(r, settings={k: v for k, v in r.settings.items() if k not in shared}) for r in rows)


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
