from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Format,
)
from cnncli.cli.printing import say, say_json
from cnncli.runs.folder import RUNS
from cnncli.runtime.errors import listed
from cnncli.support.text import duration, table

if TYPE_CHECKING:
    from cnncli.api.runs import RunRow


def runs(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = RUNS, form: AsFormat = Format.text) -> None:
    """List runs side by side, with their estimates."""
    from cnncli.api.runs import list_runs

    found = list_runs(folder)
    if form is Format.json:
        return say_json({"runs": [row.to_json() for row in found]})
    if not found:
        return say(f"There are no runs under {folder}.")
    notes = list(dict.fromkeys(note for row in found if row.estimate for note in row.estimate.qualifiers))

    def estimate(row: "RunRow") -> list[str]:
        if not (e := row.estimate):
            # Unfinished, or of format 1, which did not look for related images.
            name, value = ("val", row.val) if row.test is None else ("test", row.test)
            return ["", "", ""] if value is None else [f"({value:.1%})", "", name]
        marks = "".join(f" [{notes.index(note) + 1}]" for note in e.qualifiers)
        return [e.written(e.value), e.span, f"{e.images:,} {e.source.replace('_', '-')}{marks}"]

    rows = [
        [
            r.run,
            r.state,
            *estimate(r),
            r.epochs,
            duration(r.seconds),
            listed((f"{key}={value}" for key, value in r.settings.items()), 6),
        ]
        for r in found
    ]
    header = ["run", "state", "estimate", "95% interval", "images", "epochs", "time", "settings that differ"]
    return say(table([header, *rows], left=(0, 1, 4, 7)), *(f"[{n}] {note}" for n, note in enumerate(notes, 1)))
