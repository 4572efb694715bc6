"""A CSV or TSV file as people save it: finding its delimiter, its header and its column of images."""

import csv
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cnncli.data.layouts.finder import Finder
from cnncli.data.manifest import canonical
from cnncli.data.tree import read_tree
from cnncli.runtime.errors import UserError, suggest
from cnncli.runtime.formats import has_image_suffix

_SAMPLE_ROWS = 200
_IMAGE_HEADER = re.compile(r"file|path|image|img|photo|picture")

Row = tuple[int, list[str]]  # its line in the file, and its cells


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[Row]
    image_column: int

    def column(self, name: str, key: str) -> int:
        matches = [index for index, title in enumerate(self.header) if folded(title) == folded(name)]
        if len(matches) != 1:
            problem = "has several columns named" if matches else "has no column"
            raise UserError(f"{self.path} {problem} {name!r} (data.{key}). {suggest(name, self.header)}")
        return matches[0]


def folded(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", title.strip().casefold())


def read_sheet(path: Path, finder: Finder, image_column: str | None) -> Sheet:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    # The right delimiter is the one that sets the most names of real images apart from other cells.
    heads = {delimiter: _rows(path, text, delimiter, _SAMPLE_ROWS) for delimiter in ",;\t|"}
    found = {delimiter: _images_by_column(rows, finder) for delimiter, rows in heads.items()}
    delimiter = max(found, key=lambda candidate: max(found[candidate], default=0))
    counts = found[delimiter]
    if not any(counts):
        example = next(read_tree(finder.root).all_images(), None)
        there = f"The files there have names such as {os.path.basename(example)}" if example else "It holds none"
        raise UserError(
            f"No column of {path} names images in {finder.root}. {there}. The table needs a column of such names "
            "and one of labels. If the images are somewhere else, set data.images."
        )
    rows = _rows(path, text, delimiter)
    for line, cells in rows:
        lines_within = (inner for cell in cells if "\n" in cell for inner in cell.split("\n")[1:2])
        if any(finder.find(part.strip()) for inner in lines_within for part in inner.split(delimiter)):
            raise UserError(f"{path}:{line}: a cell swallows the rows below it. Is a quotation mark left open?")
    column = counts.index(max(counts))
    header, start = _find_header(rows, column, finder)
    body = [_fitted(path, row, header) for row in rows[start:] if row[1][: len(header)] != header]
    return Sheet(path, header, body, _image_column(Sheet(path, header, body, column), counts, image_column))


def _find_header(rows: list[Row], column: int, finder: Finder) -> tuple[list[str], int]:
    """The columns' titles (or numbers, if there are none), and the first row under them."""
    start = next(number for number, (_, cells) in enumerate(rows) if finder.find(_cell(cells, column)))
    body = {pair for _, cells in rows[start : start + _SAMPLE_ROWS] for pair in enumerate(cells) if pair[1]}
    # Rows whose images are missing may come first. They look like those below, and a header does not.
    for _, above in reversed(rows[:start]):
        if not has_image_suffix(_cell(above, column)) and body.isdisjoint(enumerate(above)):
            break
        start -= 1
    titled = [cells for _, cells in rows[:start] if any(cells[:column] + cells[column + 1 :]) and len(cells) > column]
    if not titled:
        return [str(number + 1) for number in range(len(rows[start][1]))], start
    header = next((cells for cells in reversed(titled) if _IMAGE_HEADER.search(folded(cells[column]))), titled[-1])
    last = max(column, *(number for number, title in enumerate(header) if title))
    return header[: last + 1], start


def _rows(path: Path, text: str, delimiter: str, most: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    try:
        for cells in reader:
            if any(cleaned := [canonical(cell) for cell in cells]):
                rows.append((reader.line_num, cleaned))
            if len(rows) == most:
                break
    except csv.Error as error:
        if most is None:
            raise UserError(f"{path}:{reader.line_num}: {error}. Is a quotation mark left open?") from None
    return rows


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _images_by_column(rows: list[Row], finder: Finder) -> list[int]:
    columns = range(max((len(cells) for _, cells in rows), default=0))
    names = [{_cell(cells, column) for _, cells in rows if len(cells) > 1} for column in columns]
    return [sum(bool(finder.find(name)) for name in column) for column in names]


def _fitted(path: Path, row: Row, header: list[str]) -> Row:
    line, cells = row
    if any(cells[len(header) :]):
        raise UserError(
            f"{path}:{line}: {len(cells)} cells under {len(header)} columns. "
            'Put a list of labels in quotation marks, as in "a,b".'
        )
    return line, (cells + [""] * len(header))[: len(header)]


def _image_column(sheet: Sheet, counts: list[int], chosen: str | None) -> int:
    if chosen:
        return sheet.column(chosen, "image_column")
    likely = [index for index, count in enumerate(counts[: len(sheet.header)]) if count > max(counts) / 2]
    if len(likely) > 1:  # a column of row numbers also matches 1.jpg, 2.jpg and so on
        likely = (
            [index for index in likely if any(has_image_suffix(cells[index]) for _, cells in sheet.rows[:20])]
            or [index for index in likely if _IMAGE_HEADER.search(folded(sheet.header[index]))]
            or likely
        )
    if len(likely) > 1:
        names = " and ".join(repr(sheet.header[index]) for index in likely)
        raise UserError(f"{sheet.path}: the columns {names} both name images. Set data.image_column.")
    return likely[0]
