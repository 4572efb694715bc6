from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Force,
    Format,
    Picture,
    Set,
    Source,
)
from cnncli.cli.printing import picture_output, save_picture, say, say_json
from cnncli.runs.folder import RUNS


def preview(
    source: Source,
    out: Picture = None,
    count: Annotated[int, typer.Option(min=1, max=512, metavar="N", help="How many images.")] = 32,
    set_: Set = None,
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Draw training images as the network will see them."""
    from cnncli.api.describe import preview

    output = picture_output(out or RUNS / "preview.png", "preview", force)
    path = save_picture(preview(source, count, overrides=set_ or ()), output)
    return say_json({"picture": path}) if form is Format.json else say(f"Wrote {path}.")
