"""The forms of output."""

import io
import json
import sys
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnncli.runtime.errors import UserError
from cnncli.support.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image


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
