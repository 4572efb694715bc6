from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Format,
    Set,
    Source,
)
from cnncli.cli.printing import say, say_json
from cnncli.support.text import table


def summary(
    source: Source,
    classes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stands in for the data.")] = None,
    set_: Set = None,
    form: AsFormat = Format.text,
) -> None:
    """Show each layer's shape, parameters and cost."""
    from cnncli.api.describe import summary

    layers = summary(source, classes, overrides=set_ or ())
    parameters, multiply_adds = sum(row.parameters for row in layers), sum(row.multiply_adds for row in layers)
    if form is Format.json:
        return say_json({"layers": layers, "parameters": parameters, "multiply_adds": multiply_adds})
    rows = [
        [
            r.name,
            "x".join(map(str, r.shape)),
            f"{r.parameters:,}",
            "x".join(map(str, r.receptive_field or ["all"])),
            f"{r.multiply_adds:,}",
        ]
        for r in layers
    ]
    total = ["total", "", f"{parameters:,}", "", f"{multiply_adds:,}"]
    return say(table([["layer", "output", "parameters", "receptive field", "multiply-adds"], *rows, total]))
