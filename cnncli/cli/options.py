"""Options that several commands share, and the forms of output."""

import io
import json
import sys
from dataclasses import is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cnncli.runtime.errors import UserError
from cnncli.support.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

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
MinConfidence = Annotated[float, typer.Option(min=0, max=1, metavar="P", help="Answer 'unsure' below this.")]
Threshold = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=P", help="Answer CLASS from this probability up. Multi-label: P alone sets all. Repeatable."
    ),
]
Tta = Annotated[bool, typer.Option("--tta", help="Average over the flips that training used.")]
Picture = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Where the picture goes (.png or .jpg).")]


def settings(given: list[str] | None, **named: object) -> list[str]:
    """`--set` values, with the options that are short for one: `train_time="2m"` is `train.time=2m`."""
    return [
        *(given or []),
        *(f"{key.replace('_', '.', 1)}={value}" for key, value in named.items() if value is not None),
    ]


def thresholds(given: list[str] | None, classes: list[str], multi_label: bool) -> dict[str, float]:
    parsed: dict[str, float] = {}
    for text in sorted(given or [], key=lambda text: "=" in text):  # named ones overrule a general one
        name, named, value = text.rpartition("=")
        try:
            if not named and not multi_label:
                raise ValueError
            parsed |= dict.fromkeys([name] if named else classes, float(value))
        except ValueError:
            raise UserError(f"--threshold {text}: expected CLASS=P, such as {classes[-1]}=0.3.") from None
    return parsed


def say(*lines: object) -> None:
    for line in lines:
        print("\n".join(map(printable, str(line).split("\n"))))


def say_json(value: Any) -> None:
    """Records become objects, and paths text."""
    print(json.dumps(value, allow_nan=False, default=lambda other: vars(other) if is_dataclass(other) else str(other)))


def begin_csv() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file must keep every name whole


def save_picture(picture: "Image", out: Path, source: Path | None = None) -> Path:
    from cnncli.reports.contact_sheets import encoded
    from cnncli.support import files

    kind = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}.get(out.suffix.lower())
    if kind is None:
        raise UserError(f"--out must end in .png or .jpg, and {out} does not.")
    if source and out.exists() and out.samefile(source):
        raise UserError(f"--out would overwrite the image {source} itself.")
    files.write(out, encoded(picture, kind))
    return out
