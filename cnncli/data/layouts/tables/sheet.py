"""A table as people save it: finding its delimiter, its header and its column of images."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.tables import grids
from cnncli.data.layouts.tables.cells import folded, whole_number
from cnncli.data.layouts.tables.finder import Finder
from cnncli.data.layouts.tables.grids import Grid, Line
from cnncli.data.split_names import split_within
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import has_image_suffix, is_picture_like
from cnncli.support.text import csv_cell

_SAMPLE_LINES = 200
_IMAGE_TITLE = re.compile(r"file|path|image|img|photo|picture")
_ID_TITLE = re.compile(r"(.*_)?(id|name)")
_ROW_NUMBER_TITLE = re.compile(r"|index|unnamed_\d+|no|nr|row|level_0")
_MEASURE_TITLE = re.compile(r"size|width|height|date|time")
_MASK_TITLE = re.compile(r"mask|segmentation|thumb")

IsImage = Callable[[str], bool]


class NoImageColumn(UserError):
    """A file in which no column names the images."""

    def __init__(self, message: str, names_files: bool = False) -> None:
        super().__init__(message)
        self.names_files = names_files  # it does list pictures, but they were not found


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]  # the columns' numbers, if they have no titles
    lines: list[Line]
    image_column: int
    worksheet: str = ""

    def values(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.lines]


def column_titled(header: list[str], title: str, path: Path) -> int | None:
    """The column with this `title`, in any spelling, in the `header` of the table at `path`."""
    matches = [column for column, own in enumerate(header) if own == title] or [
        column for column, own in enumerate(header) if folded(own) == folded(title)
    ]
    if len(matches) > 1:
        raise UserError(f"{path} has several columns named {title!r}. Rename one.")
    return next(iter(matches), None)


def read_sheets(path: Path, finder: Finder, start: str, image_column: str | None) -> list[Sheet]:
    """The tables in a file that name images: one, or for a workbook one for each worksheet.

    Args:
        path: The file.
        finder: Looks for the images.
        start: The folder that relative paths start from.
        image_column: The title of the column of images, if the file has such a one.
    """

    def is_path(cell: str) -> bool:
        return finder.direct(csv_cell(cell), start) is not None

    @cache
    def is_image(cell: str) -> bool:
        return is_path(cell) or bool(finder.find(cell))

    sheets, lines = find_sheets(path, is_path, is_image, image_column)
    if not sheets:
        raise _no_image_column(path, lines, finder)
    return sheets


def find_sheets(
    path: Path, is_path: IsImage, is_image: IsImage, image_column: str | None
) -> tuple[list[Sheet], list[Line]]:
    """The tables at `path` in which `is_image` holds for some cells, and the lines of the longest of all.

    `is_path` is a quicker test, which is enough if it holds for most rows. `image_column` is as in `read_sheets`.
    """
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        found = grids.workbook(path)
    else:
        found = [grids.json_grid(path) if suffix in grids.JSON_SUFFIXES else _text_grid(path, is_path, is_image)]
    sheets = []
    for grid in found:
        test = is_path if _are_paths(_sample(grid.lines), is_path) and not image_column else is_image
        if any(counts := _images_by_column(_sample(grid.lines), test)):
            sheets.append(_sheet(path, grid, counts, is_image, image_column))
    return sheets, max((grid.lines for grid in found), key=len, default=[])


def _text_grid(path: Path, is_path: IsImage, is_image: IsImage) -> Grid:
    """The right delimiter is the one that sets the most names of real images apart from other cells."""
    text = grids.read_text(path)

    def lines(form: str | int, most: int | None = None) -> list[Line]:
        return grids.delimited(path, text, form, most) if isinstance(form, str) else grids.spaced(text, form, most)

    forms: tuple[str | int, ...] = (*grids.DELIMITERS, 2, 1, 0)  # a number: spaces, with so many cells before the path
    heads = {form: lines(form, _SAMPLE_LINES) for form in forms}
    test = is_path if any(_are_paths(head, is_path) for head in heads.values()) else is_image

    def merit(form: str | int) -> tuple[int, int, bool]:
        counts, cells = _images_by_column(heads[form], test), [cells for _, cells in heads[form]]
        counts = counts[form : form + 1] if isinstance(form, int) else counts
        names = sum(any(has_image_suffix(cell) and not re.search(r"[,;\t|]", cell) for cell in row) for row in cells)
        return max(counts, default=0), 0 if any(counts) else names, sum(len(row) > 1 for row in cells) > len(cells) / 2

    form = max(heads, key=merit)
    found = lines(form)
    for number, cells in found if isinstance(form, str) else ():
        lines_within = (inner for cell in cells if "\n" in cell for inner in cell.split("\n")[1:2])
        if any(is_image(part.strip()) for inner in lines_within for part in inner.split(str(form))):
            raise UserError(f"{path}:{number}: a cell swallows the rows below it. Is a quotation mark left open?")
    return Grid(found)


def _sample(lines: list[Line]) -> list[Line]:
    """The first lines and some of the rest, since only a part of a large set's images may be there."""
    return lines[:_SAMPLE_LINES] + lines[_SAMPLE_LINES :: 1 + len(lines) // 2000]


def _are_paths(lines: list[Line], is_path: IsImage) -> bool:
    """Whether a column holds plain paths, so that no folder has to be searched."""
    return sum(any(map(is_path, filter(has_image_suffix, cells))) for _, cells in lines) > len(lines) / 2


def _images_by_column(lines: list[Line], is_image: IsImage) -> list[int]:
    columns = range(max((len(cells) for _, cells in lines), default=0))
    return [sum(map(is_image, {_cell(cells, column) for _, cells in lines})) for column in columns]


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _sheet(path: Path, grid: Grid, counts: list[int], is_image: IsImage, chosen: str | None) -> Sheet:
    sample = _sample(grid.lines)
    with_suffix = [c for c in range(len(counts)) if sum(has_image_suffix(_cell(x, c)) for _, x in sample) > 1]
    column = max([c for c in with_suffix if counts[c]] or range(len(counts)), key=counts.__getitem__)
    header, first = (grid.header, 0) if grid.header else _find_header(grid.lines, column, is_image)
    lines = [_fitted(path, line, header) for line in grid.lines[first:] if line.cells[: len(header)] != header]
    if not chosen or (named := column_titled(header, chosen, path)) is None:
        named = _image_column(path, header, lines, counts[: len(header)], with_suffix)
    if header == ["1", "2"] and re.search("split|partition|fold", path.stem, re.I) and not split_within(path.stem):
        header = ["1", path.stem] if named == 0 else [path.stem, "2"]  # what train_test_split.txt gives is no label
    return Sheet(path, header, lines, named, grid.worksheet)


def _find_header(lines: list[Line], column: int, is_image: IsImage) -> tuple[list[str], int]:
    """The columns' titles (or numbers, if there are none), and the first line under them."""
    first = next((n for n, (_, cells) in enumerate(lines) if _names_image(_cell(cells, column), is_image)), 0)
    body = {pair for _, cells in lines[first : first + _SAMPLE_LINES] for pair in enumerate(cells) if pair[1]}
    # Rows whose images are missing may come first. They look like those below, and a header does not.
    for _, above in reversed(lines[:first]):
        name = _cell(above, column)
        is_row = has_image_suffix(name) or (len(above) > 1 and whole_number(name) not in (None, str(column)))
        if not is_row and (body.isdisjoint(enumerate(above)) or _is_title(name)):
            break
        first -= 1
    titled = [cells for _, cells in lines[:first] if len(cells) > column and any(cells[:column] + cells[column + 1 :])]
    if not titled or len(lines[first].cells) == 1:
        return [str(number + 1) for number in range(len(lines[first].cells))], first
    header = max(reversed(titled), key=lambda cells: _is_title(cells[column]))  # a row of units may follow it
    return header[: 1 + max(column, *(number for number, title in enumerate(header) if title))], first


def _is_title(name: str) -> bool:
    return not any(map(str.isdigit, name)) and bool(
        _IMAGE_TITLE.search(folded(name)) or _ID_TITLE.fullmatch(folded(name))
    )


def _names_image(cell: str, is_image: IsImage) -> bool:
    return (has_image_suffix(cell) or not _is_title(cell)) and is_image(cell)


def _fitted(path: Path, line: Line, header: list[str]) -> Line:
    number, cells = line
    if any(cells[len(header) :]) and not cells[0].startswith("#"):
        raise UserError(
            f"{path}:{number}: {len(cells)} cells under {len(header)} columns. "
            'Put a list of labels in quotation marks, as in "a,b".'
        )
    return Line(number, (cells + [""] * len(header))[: len(header)])


def _image_column(path: Path, header: list[str], lines: list[Line], counts: list[int], with_suffix: list[int]) -> int:
    titles = list(map(folded, header))
    likely = [column for column in with_suffix if column < len(counts) and counts[column]]
    likely = likely or _id_columns(path, header, lines, counts, with_suffix)
    most = max(counts[column] for column in likely)
    for narrower in (
        lambda column: counts[column] > most / 2,
        lambda column: not _MASK_TITLE.search(titles[column]),
        lambda column: _IMAGE_TITLE.search(titles[column]),
    ):
        likely = list(filter(narrower, likely)) or likely
    # A path and the bare name in it are one and the same image.
    if all(len({Path(cells[c].replace("\\", "/")).stem for c in likely}) == 1 for _, cells in lines[:_SAMPLE_LINES]):
        paths = [c for c in likely if all(lines[-1].cells[c].endswith(lines[-1].cells[other]) for other in likely)]
        likely = paths[:1] or likely
    if len(likely) > 1:
        choices = (Choice("image_column", header[c], f"such as {lines[0].cells[c]}") for c in likely)
        raise Ambiguous(f"{path}: the columns {listed(repr(header[c]) for c in likely)} all name images.", choices)
    return likely[0]


def _id_columns(
    path: Path, header: list[str], lines: list[Line], counts: list[int], with_suffix: list[int]
) -> list[int]:
    """The columns that name images without their extension. Any column of numbers matches 1.jpg and 2.jpg by chance."""
    titles, columns = list(map(folded, header)), range(len(header))
    distinct = {column: len({cells[column] for _, cells in lines}) for column in columns}
    varied = [c for c in columns if distinct[c] > len(lines) / 2 and not _MEASURE_TITLE.search(titles[c])]
    named = [c for c in varied if _IMAGE_TITLE.search(titles[c])] or [c for c in varied if titles[c] == "id"]
    likely = (
        [c for c in named if counts[c]]
        or [c for c in columns if counts[c] > max(counts) / 2 and not _ROW_NUMBER_TITLE.fullmatch(titles[c])]
        or [counts.index(max(counts))]
    )
    if _ROW_NUMBER_TITLE.fullmatch(titles[likely[0]]) and len(lines) > 5:
        named += [column for column in varied if distinct[column] == len(lines)]
    rivals = [c for c in (*with_suffix, *named) if c in columns and not counts[c]]
    if rivals and all(whole_number(cells[likely[0]] or "0") for _, cells in lines[:_SAMPLE_LINES]):
        title, example = header[rivals[0]], lines[0].cells[rivals[0]]
        raise NoImageColumn(
            f"{path}: the images in the column {title!r}, such as {example!r}, are not found. "
            f"The column {header[likely[0]]!r} does match file names, but may only count the rows. "
            "Correct the names, or set data.images to their folder, or data.image_column to the other column.",
            names_files=True,
        )
    return likely


def _no_image_column(path: Path, lines: list[Line], finder: Finder) -> NoImageColumn:
    """Say which of the possible causes it is."""
    if len(lines) < 2 and not any(has_image_suffix(cell) for _, cells in lines for cell in cells):
        return NoImageColumn(f"{path} has no rows{' under its first line' if lines else ''}.")
    cells = [cell for _, cells in lines[:_SAMPLE_LINES] for cell in cells]
    name = next((cell for cell in cells if has_image_suffix(cell) or is_picture_like(cell)), None)
    elsewhere = "If the images are somewhere else, set data.images to their folder."
    if name and re.match(r"(https?|s3|gs)://", name):
        cause = f"lists addresses such as {name}, and nothing is downloaded. Fetch the images first. {elsewhere}"
    elif not finder.places:
        cause = f"lists images, but {finder.root} holds none. {elsewhere}"
    elif name is None:
        example = os.path.basename(finder.places[0].path)
        cause = (
            f"has no column of file names: its last row is {listed(map(repr, lines[-1].cells))}, and the images in "
            f"{finder.root} have names such as {example}. {elsewhere}"
        )
    elif others := finder.find(base := re.split(r"[/\\]", name)[-1]):
        cause = f"lists {name}, but {base} is in other folders: {others[0].path}. Correct the paths. {elsewhere}"
    elif others := finder.find(base.rpartition(".")[0]):
        cause = f"lists {name}, but the file has another extension: {others[0].path}. Correct or drop the extensions."
    else:
        example = os.path.relpath(finder.places[0].path, finder.root)
        cause = f"lists files such as {name}, but {finder.root} holds none of them, only such as {example}. {elsewhere}"
    return NoImageColumn(f"{path} {cause}", names_files=name is not None)
