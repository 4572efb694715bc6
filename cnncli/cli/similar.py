from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import AsFormat, Device, Force, Format, Model, OneImage, Picture
from cnncli.cli.printing import picture_output, save_picture, say, say_json
from cnncli.runs.folder import RUNS
from cnncli.support.outputs import protect
from cnncli.support.text import table


def similar(
    image: OneImage,
    folder: Annotated[
        Path | None, typer.Option("--in", metavar="FOLDER", help="Search this folder, which needs no trained model.")
    ] = None,
    model: Model = None,
    top: Annotated[int, typer.Option(min=1, max=200, metavar="K", help="How many.")] = 8,
    out: Picture = None,
    device: Device = "auto",
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Find the images most like one, among a model's training images or in a folder."""
    from cnncli.runs.model import find_model

    opened = find_model(model) if model or not folder else None
    protect([image])
    usual = (opened.folder if opened else RUNS) / f"similar-{image.stem}.png"
    output = picture_output(out or usual, "sheet of similar images", force)
    from cnncli.analysis.similar import similar

    found = similar(image, model=opened, folder=folder, top=top, device=device)
    path = save_picture(found.picture, output)
    if form is Format.json:
        return say_json({"path": image, "similar": found.nearest, "picture": path})
    rows = [["similarity", "label", "path"]]
    rows += [[f"{each.similarity:.3f}", each.label or "", each.path] for each in found.nearest]
    return say(table([row[::2] for row in rows] if folder else rows, left=(1, 2)), f"Wrote {path}.")
