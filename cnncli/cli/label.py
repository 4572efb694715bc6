from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import AsListFormat, Device, ListFormat, SetData
from cnncli.cli.printing import say, say_csv, say_json
from cnncli.runtime.errors import UserError


def label(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Folders or tables of images, labelled or not.")],
    labels: Annotated[Path, typer.Option(metavar="FILE", help="The CSV that holds the labels.")] = Path("labels.csv"),
    count: Annotated[
        int | None, typer.Option("--next", min=1, metavar="N", help="No page: print the N images most worth labelling.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="By default 8001, or any free one.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="NAME", help="Any address but loopback needs a token.")] = "127.0.0.1",
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    set_: SetData = None,
    device: Device = "auto",
    form: AsListFormat = ListFormat.text,
) -> None:
    """Label images, or correct their labels, with a model that learns meanwhile."""
    if count is None and form is not ListFormat.text:
        raise UserError("--format applies to --next N, which prints the images to label.")
    from cnncli.api.label import label, next_to_label

    if count is None:
        label(data, labels=labels, overrides=set_ or (), host=host, port=port, browser=browser, device=device)
        return
    images = next_to_label(data, count, labels=labels, overrides=set_ or (), device=device)
    if form is ListFormat.json:
        say_json({"paths": [image.path for image in images]})
    elif form is ListFormat.csv:
        say_csv([("file", "label", "origin"), *((image.file, "", image.origin.value) for image in images)])
    else:
        say(*(image.path for image in images))
