from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Device,
    Force,
    Format,
    Model,
    OneImage,
    Picture,
)
from cnncli.cli.printing import picture_output, save_picture, say, say_json
from cnncli.support.outputs import protect
from cnncli.support.text import table


def similar(
    image: OneImage,
    model: Model = None,
    top: Annotated[int, typer.Option(min=1, max=200, metavar="K", help="How many.")] = 8,
    out: Picture = None,
    device: Device = "auto",
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Find the training images that a model finds most alike."""
    from cnncli.runs.model import find_model

    opened = find_model(model)
    protect([image])
    output = picture_output(out or opened.folder / f"similar-{image.stem}.png", "sheet of similar images", force)
    from cnncli.analysis.similar import similar

    found = similar(image, model=opened, top=top, device=device)
    path = save_picture(found.picture, output)
    if form is Format.json:
        return say_json({"path": image, "similar": found.nearest, "picture": path})
    rows = [[f"{neighbour.similarity:.3f}", neighbour.label, neighbour.path] for neighbour in found.nearest]
    return say(table([["similarity", "label", "path"], *rows], left=(1, 2)), f"Wrote {path}.")
