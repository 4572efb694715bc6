from pathlib import Path
from typing import Annotated

import typer

from cnncli.cli.options import (
    AsFormat,
    Backbone,
    Device,
    Force,
    Format,
    Set,
    Time,
    one_or_several,
    settings,
)
from cnncli.cli.printing import say, say_json
from cnncli.support.text import command


def init(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Folders or tables of images.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path("config.yaml"),
    scratch: Annotated[bool, typer.Option("--scratch", help="A stack of layers, not a pretrained backbone.")] = False,
    set_: Set = None,
    time: Time = None,
    backbone: Backbone = None,
    device: Device = "auto",
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Write a commented config that suits the data."""
    from cnncli.api.init import init

    path = init(
        one_or_several(data),
        out,
        scratch=scratch,
        overrides=settings(set_, backbone, train_time=time),
        device=device,
        force=force,
    )
    if form is Format.json:
        return say_json({"config": path})
    return say(f"Wrote {path}. Next:", f"  {command('cnn', 'train', path)}")
