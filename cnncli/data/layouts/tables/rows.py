"""From a sheet to rows that each have their image and their split."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.config.data.reading import as_list
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.tables.cells import folded
from cnncli.data.layouts.tables.finder import Finder, Place, as_path
from cnncli.data.layouts.tables.grids import Line
from cnncli.data.layouts.tables.sheet import Sheet, column_titled
from cnncli.data.layouts.tables.split_columns import UNUSED, read_splits
from cnncli.data.origins import ORIGIN_COLUMN, Origin
from cnncli.data.reading import Evidence
from cnncli.data.split_names import split_within
from cnncli.runtime.errors import listed
from cnncli.runtime.formats import has_image_suffix
from cnncli.support.text import counted, csv_cell

_NOTE = re.compile(r"#|(grand )?(total|sum|count)\b", re.I)
_ORIGINS = {origin.value for origin in Origin}


class Row(NamedTuple):
    file: Path
    line: int
    cells: list[str]
    image: str
    split: str | None  # None where the table does not say

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Table:
    """The rows of all the files that have the same columns, such as train.csv and val.csv."""

    files: list[Path]
    header: list[str]
    rows: list[Row]
    image_column: int
    split_columns: list[int]
    origin_column: int | None = None  # only a label file of `cnn label` has one

    @property
    def free(self) -> list[int]:
        """The columns that may hold labels or groups."""
        taken = {self.image_column, self.origin_column, *self.split_columns}
        return [column for column in range(len(self.header)) if column not in taken]

    @property
    def name(self) -> str:
        return listed(dict.fromkeys(file.name for file in self.files), 3)

    def column(self, title: str) -> int | None:
        return column_titled(self.header, title, self.files[0])

    def values(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]


@dataclass(frozen=True)
class Lookup:
    """How the names in a sheet lead to files."""

    start: str  # the folder that relative paths start from
    finder: Finder | None = None  # None if every name is a plain path, as in an unpacked archive
    by_folder_cell: bool = False  # whether a cell that names one namesake's folder settles which is meant


def read_table(sheet: Sheet, split: str | None, lookup: Lookup, data: Data, evidence: Evidence) -> Table:
    """Find each line's image and split.

    Args:
        sheet: The lines.
        split: The one that the file's name or folder gives, if any.
        lookup: Where the images are.
        data: The user's settings.
        evidence: Is told of the rows that are left out, and of missing images.
    """
    origin = _origin_column(sheet)
    given = (
        column_titled(sheet.header, title, sheet.path) for title in as_list(data.label_column) + as_list(data.group)
    )
    taken = {sheet.image_column, origin, *given}
    splits, split_columns = read_splits(sheet, [c for c in range(len(sheet.header)) if c not in taken], data)
    if origin is not None:
        splits = [UNUSED if o == Origin.UNUSABLE else s for s, o in zip(splits, sheet.values(origin), strict=True)]
    if unused := splits.count(UNUSED):
        evidence.left_out.append(f"{counted(unused, 'row')} that {sheet.path.name} marks to be left out")
    splits = [own or split for own in splits]
    images = _locate(sheet, splits, lookup, evidence)
    if notes := images.count(None):
        evidence.left_out.append(f"{counted(notes, 'line')} of {sheet.path.name} without an image")
    rows = [
        Row(sheet.path, number, cells, image, its_split)
        for (number, cells), image, its_split in zip(sheet.lines, images, splits, strict=True)
        if image
    ]
    return Table([sheet.path], sheet.header, rows, sheet.image_column, split_columns, origin)


def stacked(tables: Iterable[Table]) -> list[Table]:
    """The `tables` with the same columns as one, so that a small file is read as its larger sibling is."""
    alike = defaultdict(list)
    for table in tables:
        alike[tuple(table.header), table.image_column, tuple(table.split_columns), table.origin_column].append(table)
    return [
        replace(same[0], files=[f for t in same for f in t.files], rows=[row for t in same for row in t.rows])
        for same in alike.values()
    ]


def joined(sheet: Sheet, title: str, pairs: dict[str, str]) -> Sheet | None:
    """The `sheet` with a column `title` added, if `pairs` gives a value for each of its ids, as in CUB-200."""
    if len(pairs) - len(sheet.lines) not in (0, 1):  # one more may be a header
        return None
    if len(set(pairs.values())) == len(pairs):  # names for numbered classes, and no labels or splits
        return None
    for column in range(len(sheet.header)):
        ids = set(sheet.values(column))
        if column != sheet.image_column and len(ids) == len(sheet.lines) and ids <= pairs.keys():
            own_title = next((value for key, value in pairs.items() if key not in ids), title)
            header = ["id" if c == column else own for c, own in enumerate(sheet.header)]
            lines = [Line(number, [*cells, pairs[cells[column]]]) for number, cells in sheet.lines]
            return replace(sheet, header=[*header, own_title], lines=lines)
    return None


def _origin_column(sheet: Sheet) -> int | None:
    titles = list(map(folded, sheet.header))
    if ORIGIN_COLUMN in titles and "label" in titles and set(sheet.values(titles.index(ORIGIN_COLUMN))) <= _ORIGINS:
        return titles.index(ORIGIN_COLUMN)
    return None


def _locate(sheet: Sheet, splits: list[str | None], lookup: Lookup, evidence: Evidence) -> list[str | None]:
    """Each line's image, or the path at which it is missing. None for a line of totals or notes."""
    names, finder, start = sheet.values(sheet.image_column), lookup.finder, lookup.start
    if finder is None:
        return [as_path(name, start) for name in names]
    images = [finder.direct(name, start) or finder.direct(csv_cell(name), start) for name in names]
    matches = {row: finder.find(names[row]) for row, image in enumerate(images) if not image}
    bare = {row for row in matches if not re.search(r"[/\\]", names[row])}
    if len(matches) < len(names) / 2:  # the names are plain paths, so a namesake in another folder is another image
        folders = {os.path.dirname(image) for image in images if image}
        folders = {start} if start in folders else folders
        matches |= {row: [place for place in matches[row] if os.path.dirname(place.path) in folders] for row in bare}
    homes = _homes(((splits[row], places) for row, places in matches.items()), finder)
    has_suffixes = sum(map(has_image_suffix, names)) > len(names) / 2
    for row, places in matches.items():
        name, line, split = names[row], sheet.lines[row], splits[row]
        if split in homes and not _says_split(name):
            places = next(filter(None, ([p for p in places if p.split == home] for home in homes[split])), [])
        if len(places) > 1 and lookup.by_folder_cell:
            places = [place for place in places if Path(place.path).parent.name in line.cells] or places
        if len(places) > 1:
            raise _which_namesake(sheet, line, places)
        if places:
            images[row] = places[0].path
        elif name and (has_image_suffix(name) or not (has_suffixes or _NOTE.match(name))) and not name.startswith("# "):
            images[row] = as_path(name, start)
            evidence.missing.add(as_path(name, start))
    return images


def _says_split(name: str) -> bool:
    return any(map(split_within, re.split(r"[/\\]", name)[:-1]))


def _homes(matches: Iterable[tuple[str | None, list[Place]]], finder: Finder) -> dict[str | None, list[str | None]]:
    """For the rows of each split, the splits of the folders that their images may lie in, best first.

    train/3.png and test/3.png are different images, and one never stands in for the other.
    """
    tally: dict[str | None, Counter[str | None]] = defaultdict(Counter)
    has_namesakes = False
    for split, places in matches:
        tally[split].update(splits := {place.split for place in places})
        has_namesakes |= split is None and len(splits) > 1
    homes: dict[str | None, list[str | None]] = {}
    for split, found in tally.items():
        if split is None:
            if has_namesakes and found["train"] > max(found["val"], found["test"], found[None]):
                homes[None] = ["train"]
        elif split != UNUSED:
            # A val.csv may well pick its images from train/, where there is no val/.
            has_own = split == "train" or found[None] or any(place.split == split for place in finder.places)
            homes[split] = (
                [split, None] if has_own else ["train" if found["train"] else "test" if found["test"] else "val"]
            )
    return homes


def _which_namesake(sheet: Sheet, line: Line, places: list[Place]) -> Ambiguous:
    paths, name = [place.path for place in places], line.cells[sheet.image_column]
    folders = list(dict.fromkeys(map(os.path.dirname, paths)))
    question = f"{sheet.path}:{line.number}: {name!r} could be {listed(paths, 3)}."
    if len(folders) == 1:
        return Ambiguous(f"{question} Write the extension in the table.")
    top = os.path.commonpath(folders)
    branches = dict.fromkeys(os.path.join(top, *Path(folder).relative_to(top).parts[:1]) for folder in folders)
    return Ambiguous(question, (Choice("images", branch, "if all its images are there") for branch in branches))
