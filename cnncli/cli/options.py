"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cnncli.runtime.errors import UserError

UNREADABLE_INPUTS = 3


class Format(StrEnum):
    text = "text"
    json = "json"


class ListFormat(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


_FORMAT = typer.Option("--format", help="How results are printed.")

AsFormat = Annotated[Format, _FORMAT]
AsListFormat = Annotated[ListFormat, _FORMAT]
Model = Annotated[Path | None, typer.Option(metavar="RUN_OR_FILE", help="By default the newest finished run.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replace a setting, as in train.epochs=5. Repeatable."),
]
SetData = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How to read DATA, as in data.label_column=kind. Repeatable."),
]
Time = Annotated[
    str | None, typer.Option("--time", metavar="TIME", help="A budget for the run (or each fold), such as 90s or 2m.")
]
Backbone = Annotated[
    str | None, typer.Option(metavar="NAME", help="The pretrained model, such as resnet18 or any of timm's.")
]
AlwaysAnswer = Annotated[bool | None, typer.Option("--always-answer", help="Give a label even to an unfamiliar image.")]
MinConfidence = Annotated[float | None, typer.Option(min=0, max=1, metavar="P", help="Answer 'unsure' below this.")]
Threshold = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=P", help="Answer CLASS from this probability up. Multi-label: P alone sets all. Repeatable."
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that cnn did not write. Inputs are still kept.")]
Tta = Annotated[bool, typer.Option("--tta", help="Average over the flips that training used.")]
Picture = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Where the picture goes (.png or .jpg).")]
Source = Annotated[
    str, typer.Argument(metavar="CONFIG_OR_DATA", help="A config, a run, or a folder or table of images.")
]
OneImage = Annotated[Path, typer.Argument(metavar="IMAGE", exists=True, dir_okay=False)]


def settings(given: list[str] | None, backbone: str | None = None, **named: object) -> list[str]:
    """`--set` values, with the options that are short for one: `train_time="2m"` is `train.time=2m`."""
    return [
        *([f"model.0.pretrained.name={backbone}"] if backbone else []),
        *(given or []),
        *(f"{key.replace('_', '.', 1)}={value}" for key, value in named.items() if value is not None),
    ]


def one_or_several(sources: list[str]) -> str | list[str]:
    """A config, or data; several arguments can only be data."""
    if len(sources) > 1 and (configs := [name for name in sources if name.lower().endswith((".yaml", ".yml"))]):
        raise UserError(
            f"{configs[0]} is a config, which takes no other argument. For other data: --set data.path=DATA"
        )
    return sources if len(sources) > 1 else sources[0]
