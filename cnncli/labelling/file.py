"""The label file: a plain CSV that `cnn label` and a person may both edit."""

import csv
import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cnncli.data.cache import cache_folder
from cnncli.data.layouts.tables.finder import Finder, as_path
from cnncli.data.manifest import Sample, canonical
from cnncli.data.origins import NO_LABELS, ORIGIN_COLUMN, Origin
from cnncli.data.tree import read_tree
from cnncli.runtime.errors import UserError, listed
from cnncli.support import files
from cnncli.support.text import csv_cell, csv_line

SEPARATOR = ";"
COLUMNS = ("file", "label", ORIGIN_COLUMN)
_CHECKED = "checked"


class Label(NamedTuple):
    """What is known of one image."""

    classes: tuple[str, ...]
    origin: Origin = Origin.GIVEN
    is_checked: bool = False  # a person has looked at it again, so it is not disputed any more


UNUSABLE = Label((), Origin.UNUSABLE)


class LabelFile:
    """The rows of the file at `path`, by each image's absolute path. Columns and rows that are not ours are kept.

    New rows take their split and group from `samples`, so that training on the file keeps them.
    """

    def __init__(self, path: Path, samples: Mapping[str, Sample] | None = None) -> None:
        self.path, self.samples = Path(os.path.abspath(path)), samples or {}
        self.labels: dict[str, Label] = {}
        self.cells: dict[str, dict[str, str]] = {}
        self._columns: list[str] = list(COLUMNS)
        self._lines: dict[str, str] = {}  # each row as text, so that a save formats only the rows that it changes
        self._content = b""
        self.refresh()

    def lock(self) -> FileLock:
        """To hold from `refresh` to `save`, since another process may have the same file."""
        name = files.digest(os.fsencode(os.path.realpath(self.path)))
        return FileLock(cache_folder() / "locks" / f"{name}.lock")

    def refresh(self) -> bool:
        """Read the file again if someone else has changed it, and say whether they had."""
        content = self._read()
        if content == self._content:
            return False
        self._parse(content)
        self._content, self._lines = content, {}
        return True

    def save(self, changes: Mapping[str, Label | None]) -> None:
        """Write these images' labels; None takes a label away. If writing fails, nothing has changed."""
        changed = {image: self._cells_for(image, label) for image, label in changes.items()}
        columns = list(dict.fromkeys([*self._columns, *(name for row in changed.values() for name in row)]))
        cells = self.cells | changed
        for image, label in changes.items():
            if label is None and not any(value for name, value in cells[image].items() if name != "file"):
                del cells[image]
        known = self._lines if columns == self._columns else {}
        lines = {
            image: (image not in changed and known.get(image)) or csv_line(row.get(name, "") for name in columns)
            for image, row in cells.items()
        }
        content = (csv_line(columns) + "".join(lines.values())).encode(errors="surrogateescape")
        if self._read() != self._content:
            raise UserError(f"{self.path.name} was edited at that very moment. Try again.")
        files.write(self.path.resolve(), content)  # a link stays a link
        self.cells, self._columns, self._lines, self._content = cells, columns, lines, content
        for image, label in changes.items():
            if label is None:
                self.labels.pop(image, None)
            else:
                self.labels[image] = label

    def name_of(self, image: str) -> str:
        """How the file writes the absolute path `image`."""
        folder, name = os.path.split(image)
        return _relative(folder, str(self.path.parent)) + name

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _cells_for(self, image: str, label: Label | None) -> dict[str, str]:
        cells = dict(self.cells.get(image) or self._new_row(image))
        cells.pop(_CHECKED, None)
        if label is None:
            return cells | {"label": "", ORIGIN_COLUMN: ""}
        text = "" if label.origin is Origin.UNUSABLE else SEPARATOR.join(label.classes) or NO_LABELS
        return (
            cells | {"label": text, ORIGIN_COLUMN: label.origin.value} | ({_CHECKED: "yes"} if label.is_checked else {})
        )

    def _new_row(self, image: str) -> dict[str, str]:
        row, sample = {"file": self.name_of(image)}, self.samples.get(image)
        if sample and sample.split != "train":
            row["split"] = sample.split
        if sample and sample.group:
            row["group"] = sample.group
        return row

    def _parse(self, content: bytes) -> None:
        columns, rows = self._table(content)
        is_plain = ORIGIN_COLUMN not in columns  # typed by hand, so it is read as any other table is
        finder = Finder(str(self.path.parent), lambda: read_tree(str(self.path.parent)))
        labels: dict[str, Label] = {}
        cells: dict[str, dict[str, str]] = {}
        for line, values in rows:
            where = f"{self.path}:{line}"
            if any(values[len(columns) :]):
                raise UserError(f"{where}: {len(values)} cells under {len(columns)} columns. Write lists as a;b.")
            row = dict(zip(columns, values if is_plain else map(csv_cell, values), strict=False))
            if not row.get("file"):
                raise UserError(f"{where}: the row names no file.")
            image, label = self._locate(row["file"], finder, where), _label_in(row, is_plain, where)
            if label and labels.setdefault(image, label).classes != label.classes:
                raise UserError(f"{where}: {row['file']} has another label in an earlier row. Keep one of them.")
            if label and label.classes:
                row["label"] = SEPARATOR.join(label.classes)
            cells[image] = cells.get(image, {}) | {name: value for name, value in row.items() if value}
        self.labels, self.cells, self._columns = labels, cells, list(dict.fromkeys([*columns, *COLUMNS]))

    def _table(self, content: bytes) -> tuple[list[str], list[tuple[int, list[str]]]]:
        """The columns' titles, and each row's line and cells."""
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{self.path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # a spreadsheet may have saved it
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, values) for row in reader if any(values := [cell.strip() for cell in row])]
        except csv.Error as error:
            raise UserError(f"{self.path}:{reader.line_num}: {error}. Is a quotation mark left open?") from None
        if not rows:
            return list(COLUMNS), []
        titles = [csv_cell(title) for title in rows[0][1]]
        while not titles[-1]:
            titles.pop()
        columns = [
            title.lower() if title.lower() in (*COLUMNS, _CHECKED, "split", "group") else title for title in titles
        ]
        if not {"file", "label"} <= set(columns) or len(set(columns)) < len(columns):
            raise UserError(
                f"{self.path} is not a label file, whose first line is `file,label`, and it is left as it is. "
                "Name another file with --labels."
            )
        return columns, rows[1:]

    def _locate(self, name: str, finder: Finder, where: str) -> str:
        direct = as_path(name, finder.root)
        if direct in self.samples or direct in self.cells or os.path.isfile(direct):
            return direct
        found = [place.path for place in finder.find(name)]
        if len(found) > 1:
            raise UserError(f"{where}: {name!r} could be {listed(found, 3)}. Write its folder too.")
        return found[0] if found else direct


def _label_in(row: dict[str, str], is_plain: bool, where: str) -> Label | None:
    try:
        origin = Origin(row.get(ORIGIN_COLUMN, "").lower())
    except ValueError:
        known = ", ".join(filter(None, Origin))
        raise UserError(f"{where}: the origin {row[ORIGIN_COLUMN]!r} is not {known} or empty.") from None
    if origin is Origin.UNUSABLE:
        return UNUSABLE
    if not (text := row.get("label")):
        return None
    names = [] if text == NO_LABELS else re.split("[;,|]" if is_plain else SEPARATOR, text)
    return Label(tuple(dict.fromkeys(filter(None, map(canonical, names)))), origin, bool(row.get(_CHECKED)))


@lru_cache(4096)
def _relative(folder: str, start: str) -> str:
    """What stands before the names of a folder's files."""
    with suppress(ValueError):  # Windows has no relative path to another drive
        folder = os.path.relpath(folder, start)
    return "" if folder == "." else folder.replace(os.sep, "/").rstrip("/") + "/"
