from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cnncli.cli.options import AsFormat, Force, Format, Set, Source
from cnncli.cli.printing import say, say_json
from cnncli.support.outputs import Output
from cnncli.support.progress import log
from cnncli.support.text import table

if TYPE_CHECKING:
    from cnncli.layers.summary import LayerRow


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
    parameters, multiply_adds = sum(row.parameters for row in layers), sum(row.multiply_adds for row in layers)
    if form is Format.json:
        return say_json({"layers": layers, "parameters": parameters, "multiply_adds": multiply_adds})
    total = ["total", "", f"{parameters:,}", "", f"{multiply_adds:,}"]
    return say(table([["layer", "output", "parameters", "receptive field", "multiply-adds"], *_lines(layers), total]))


def _lines(layers: Sequence["LayerRow"], indent: str = "") -> Iterator[list[str]]:
    """A container's line gives its sum. Its paths follow it, each begun by a dash as in a config."""
    for number, row in enumerate(layers):
        name = (f"{indent[:-2]}- " if indent and not number else indent) + row.name
        shape, seen = ("x".join(map(str, sizes)) for sizes in (row.shape, row.receptive_field or ["all"]))
        yield [name, shape, f"{row.parameters:,}", seen, f"{row.multiply_adds:,}"]
        for path in row.paths:
            yield from _lines(path, indent + "  ") if path else [[f"{indent}- (input)", "", "", "", ""]]
