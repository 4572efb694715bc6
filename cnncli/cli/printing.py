"""The forms of output."""

import errno
import io
import json
import sys
from collections.abc import Iterable
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnncli.support.outputs import Output
from cnncli.support.text import csv_line, printable

if TYPE_CHECKING:
    from PIL.Image import Image


class ReaderGone(Exception):
    """Nobody reads the output any more, as after `| head`."""


def emit(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is what Windows says
            raise
        raise ReaderGone from None


def say(*lines: object) -> None:
    emit("".join(f"{printable(line)}\n" for text in lines for line in str(text).split("\n")))


def say_json(value: Any) -> None:
    """Records become objects, and paths text."""
    emit(
        json.dumps(value, allow_nan=False, default=lambda other: vars(other) if is_dataclass(other) else str(other))
        + "\n"
    )


def say_csv(rows: Iterable[Iterable[object]]) -> None:
    """A file gets every name whole, in UTF-8. A terminal gets control characters spelt out."""
    if sys.stdout.isatty():
        rows = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    emit("".join(map(csv_line, rows)))


def picture_output(path: Path, kind: str, force: bool) -> Output:
    return Output(path, kind, force, (".png", ".jpg", ".jpeg"))


def save_picture(picture: "Image", output: Output) -> Path:
    from cnncli.reports.contact_sheets import encoded

    return output.write(encoded(picture, "png" if output.path.suffix.lower() == ".png" else "jpeg"))
