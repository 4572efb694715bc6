from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Format,
)
from cnncli.cli.printing import say, say_json
from cnncli.runs.folder import RUNS
from cnncli.runtime.errors import listed
from cnncli.support.text import duration, table


def runs(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = RUNS, form: AsFormat = Format.text) -> None:
    """Compare runs."""
    from cnncli.api.runs import list_runs

    found = list_runs(folder)
    if form is Format.json:
        return say_json({"runs": found})
    if not found:
        return say(f"There are no runs under {folder}.")
    rows = [
        [
            r.run,
            r.state,
            r.epochs,
            duration(r.seconds),
            *("" if s is None else f"{s:.1%}" for s in (r.val, r.test)),
            listed((f"{key}={value}" for key, value in r.settings.items()), 6),
        ]
        for r in found
    ]
    return say(
        table([["run", "state", "epochs", "time", "val", "test", "settings that differ"], *rows], left=(0, 1, 6))
    )
