from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Force,
    Format,
    Model,
    OneImage,
    Picture,
)
from cnncli.cli.printing import picture_output, save_picture, say, say_json
from cnncli.support.outputs import protect


def explain(
    image: OneImage,
    model: Model = None,
    label: Annotated[str | None, typer.Option("--class", metavar="NAME", help="By default the likeliest.")] = None,
    out: Picture = None,
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Show where a model looked, and what its layers saw."""
    from cnncli.runs.model import find_model

    opened = find_model(model)
    protect([image])
    output = picture_output(out or opened.folder / f"explain-{image.stem}.png", "explanation", force)
    from cnncli.analysis.explain import explain

    found = explain(image, model=opened, label=label)
    path = save_picture(found.picture, output)
    if form is Format.json:
        grid = found.grid and {"layer": found.grid.layer, "values": found.grid.values.tolist()}
        return say_json(
            {**found.prediction.to_json(), "path": image, "explained": found.label, "grad_cam": grid, "picture": path}
        )
    return say(f"{image}: {found.label} {found.prediction.probabilities[found.label]:.1%}", f"Wrote {path}.")
