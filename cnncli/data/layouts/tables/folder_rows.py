"""Tables with a row for each folder of images, such as a patient's or a study's."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cnncli.data.layouts.folders import may_be_classes
from cnncli.data.layouts.tables.cells import IDENTITY_WORDS, LABEL_TITLE, folded, whole_number
from cnncli.data.layouts.tables.finder import Finder, Place
from cnncli.data.layouts.tables.grids import Line
from cnncli.data.layouts.tables.sheet import NoImageColumn, Sheet, find_sheets, read_sheets
from cnncli.data.split_names import Parts, split_within


def read_image_rows(path: Path, finder: Finder, start: str, image_column: str | None) -> list[Sheet]:
    """As `read_sheets`, with the same arguments; but a row that names a folder becomes a row for each image in it."""
    try:
        return read_sheets(path, finder, start, image_column)
    except NoImageColumn as error:
        if error.names_files or not (sheets := _by_folder(path, finder)):
            raise
        return sheets


def _by_folder(path: Path, finder: Finder) -> list[Sheet]:
    folders: dict[str, dict[Parts, list[Place]]] = defaultdict(lambda: defaultdict(list))
    for place in finder.places:
        for depth, name in enumerate(place.folders[1:], 2):
            folders[whole_number(name) or name][place.folders[:depth]].append(place)

    def images_in(cell: str) -> list[Place]:
        *above, name = re.split(r"[/\\]", cell.casefold().strip("/\\"))
        found = [
            places
            for parts, places in folders.get(whole_number(name) or name, {}).items()
            if all(own == written for own, written in zip(reversed(parts[1:-1]), reversed(above), strict=False))
        ]
        if len(found) > 1:
            found = [places for places in found if places[0].split == split_within(path.stem)]
        return found[0] if len(found) == 1 else []

    sheets = []
    for sheet in find_sheets(path, lambda cell: False, lambda cell: bool(images_in(cell)), None)[0]:
        if _names_cases(sheet):
            names = sheet.values(sheet.image_column)
            lines = [
                Line(number, [*cells, place.path])
                for (number, cells), name in zip(sheet.lines, names, strict=True)
                for place in images_in(name)
            ]
            header = [*sheet.header, "image file"]
            if not re.search(IDENTITY_WORDS, folded(header[sheet.image_column]).replace("path", "")):
                header[sheet.image_column] = "group"
            sheets.append(replace(sheet, header=header, lines=lines, image_column=len(sheet.header)))
    return sheets


def _names_cases(sheet: Sheet) -> bool:
    """False for a table that says something about each class folder, such as its Latin name or its family."""
    names, title = sheet.values(sheet.image_column), folded(sheet.header[sheet.image_column])
    others = [column for column in range(len(sheet.header)) if column != sheet.image_column]
    if re.search("class|label|categ", title) or len(set(names)) < len(names):
        return False
    if not others:  # a list of the patients in one split
        return split_within(sheet.path.stem) is not None and not may_be_classes(names)
    has_labels = any(LABEL_TITLE.fullmatch(folded(sheet.header[column])) for column in others)
    is_about_cases = has_labels or not may_be_classes(names) or "/" in names[0] or split_within(sheet.path.stem)
    is_titled = re.fullmatch(rf"({IDENTITY_WORDS})(_.*|id)?", title)
    return bool(is_about_cases or is_titled) and any(len(set(sheet.values(column))) < len(names) for column in others)
