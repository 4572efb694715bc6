"""Value types that several sections share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cnncli.layers.options import expecting


def number_if_possible(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def int_or_float(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else number_if_possible(value)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"(\s*\d+\.?\d*\s*(h|min|m|s))+", value):
        return value
    return sum(float(n) * {"h": 3600, "m": 60, "s": 1}[u] for n, u in re.findall(r"([\d.]+)\s*([hms])", value))


Share = Annotated[float, Field(ge=0, lt=1)]
Strength = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Split = Annotated[Share | Text, BeforeValidator(number_if_possible), expecting("a share below 1, or a path")]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds), expecting("a time such as 90s, 2m or 1h")]


def absolute(value: Any, folder: Path) -> Any:
    """A path, or each in a list, starting from `folder`. Anything else is left for the schema to refuse."""
    if isinstance(value, list | tuple):
        return [absolute(item, folder) for item in value]
    if not isinstance(value, str | os.PathLike) or value == "":
        return value
    return os.path.abspath(folder / os.path.expanduser(str(value).replace("\\", "/")))
