from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Format,
)
from cnncli.cli.printing import say, say_json
from cnncli.runs.folder import RUNS
from cnncli.support.text import table


def runs(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = RUNS, form: AsFormat = Format.text) -> None:
    """List runs side by side, with their estimates."""
    from cnncli.api.runs import list_runs

    found = list_runs(folder)
    if form is Format.json:
        return say_json({"runs": [row.to_json() for row in found]})
    if not found:
        return say(f"There are no runs under {folder}.")
    return say(table(found.table(), left=(0, 1, 4, 7)), *found.sentences())
