from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import UNREADABLE_INPUTS, AsFormat, Device, Format, SetData
from cnncli.cli.printing import say, say_json


def compare(
    a: Annotated[Path, typer.Argument(metavar="RUN", help="A run or a model file.")],
    b: Annotated[Path, typer.Argument(metavar="RUN", help="Another; the difference is this one less the first.")],
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A folder or table; by default the runs' held-out images.")
    ] = None,
    set_: SetData = None,
    device: Device = "auto",
    form: AsFormat = Format.text,
) -> None:
    """Compare two models on the same images that neither has seen."""
    from cnncli.analysis.compare import compare
    from cnncli.cli.scores import comparison_text

    result = compare(a, b, data, overrides=set_ or (), device=device)
    if form is Format.json:
        say_json(result.to_json())
    else:
        say(comparison_text(result))
    if result.a.skipped:
        raise typer.Exit(UNREADABLE_INPUTS)
