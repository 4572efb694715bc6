from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import AsFormat, Force, Format, Set, Source
from cnncli.cli.printing import say, say_json
from cnncli.support.outputs import Output
from cnncli.support.progress import log


def summary(
    source: Source,
    classes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stands in for the data.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw the network.")] = None,
    force: Force = False,
    set_: Set = None,
    form: AsFormat = Format.text,
) -> None:
    """Show each layer's shape, parameters and cost."""
    drawing = out and Output(out, "drawing", force, (".svg",))
    from cnncli.api.describe import summary
    from cnncli.reports.drawing import network_svg

    layers = summary(source, classes, overrides=set_ or ())
    if drawing:
        log.info(f"Wrote {drawing.write(network_svg(layers))}.")
    if form is Format.json:
        return say_json({"layers": layers, "parameters": layers.parameters, "multiply_adds": layers.multiply_adds})
    return say(layers)
