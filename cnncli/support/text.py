"""Keeping users' names plain text in terminals and spreadsheets, and wording figures."""

import csv
import io
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?$)[=+\-@\t\r']")


def printable(text: object) -> str:
    """The text with control characters spelt out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def csv_line(cells: Iterable[object]) -> str:
    """A CSV line in which an apostrophe keeps a spreadsheet from taking a name for a formula."""
    line = io.StringIO()
    csv.writer(line).writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def csv_cell(cell: str) -> str:
    """The text that `csv_line` was given."""
    return cell.removeprefix("'")


def command(*words: object) -> str:
    """A command line that is safe to paste into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])


def table(rows: Sequence[Sequence[object]], left: Iterable[int] = (0,)) -> str:
    """Rows as aligned columns: to the left where named, otherwise to the right."""
    cells, left = [[printable(cell) for cell in row] for row in rows], set(left)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join((c.ljust if i in left else c.rjust)(widths[i]) for i, c in enumerate(row)).rstrip() for row in cells
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def byte_size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
