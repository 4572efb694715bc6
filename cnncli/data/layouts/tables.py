"""Labelled images from a table."""

import os
import re
from pathlib import Path

from cnncli.config.data import Data
from cnncli.data.layouts.finder import Finder
from cnncli.data.layouts.labels import holds_marks, is_yes, label_columns, read_labels
from cnncli.data.layouts.sheet import Row, Sheet, folded, read_sheet
from cnncli.data.manifest import Manifest, Sample, split_named, split_within
from cnncli.data.tree import read_tree
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import has_image_suffix
from cnncli.support.progress import log
from cnncli.support.text import counted

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

# For a column that says yes or no: the split of each answer.
_SPLIT_FLAGS = {"is_valid": ("val", "train"), "is_test": ("test", "train"), "is_train": ("train", "test")}
_GROUP_HEADER = re.compile(r"(group|patient|subject|camera)(_?id)?")


def read_table(path: Path, data: Data) -> Manifest:
    finder = Finder(data.images or _usual_place(path))
    sheet = read_sheet(path, finder, data.image_column)
    named = [data.label_column] if isinstance(data.label_column, str) else data.label_column or []
    taken = {sheet.image_column, *(sheet.column(name, "label_column") for name in named)}
    free = [column for column in range(len(sheet.header)) if column not in taken]
    split_column = _split_column(sheet, free, data)
    group_column = _group_column(sheet, [column for column in free if column != split_column], data)
    free = [column for column in free if column not in (split_column, group_column)]

    located = {row[0]: _locate(sheet, row, split_column, finder) for row in sheet.rows}
    rows = [row for row in sheet.rows if located[row[0]]]
    columns = label_columns(sheet, rows, free, data)
    tests = [row for row in rows if _split(sheet, row, split_column) == "test"]
    unlabelled = 0
    if not any(cells[column] for _, cells in tests for column in columns):  # answers withheld, not negatives
        rows, unlabelled = [row for row in rows if _split(sheet, row, split_column) != "test"], len(tests)
    column = read_labels(sheet, rows, columns, data)
    samples: dict[tuple[str, str], Sample] = {}
    for row, labels in zip(rows, column.labels, strict=True):
        image, split, where = str(located[row[0]]), _split(sheet, row, split_column), f"{path}:{row[0]}"
        if not column.multi_label and not labels:
            if data.task == "auto" and split != "test":
                raise UserError(
                    f"{where}: the row has no label. Set data.task to single to leave such rows out, "
                    "or to multi if they show none of the labels."
                )
            unlabelled += 1
            continue
        if earlier := samples.get((image, split)):
            if set(earlier.labels) != set(labels) and data.task != "multi":
                raise UserError(
                    f"{where}: {row[1][sheet.image_column]} has another label in an earlier row. "
                    "Correct one of them, or set data.task to multi to give it both."
                )
            labels = tuple(dict.fromkeys(earlier.labels + labels))
        if not column.multi_label and len(labels) > 1:
            raise UserError(f"{where}: the row has several labels, but data.task is single.")
        group = None if group_column is None else row[1][group_column].casefold() or None
        samples[image, split] = Sample(image, labels, split, group)
    if unlabelled:
        log.warning(f"Left out {counted(unlabelled, 'row')} of {path.name} without a label.")
    # Sorting the sheet must not change the split.
    return Manifest(sorted(samples.values(), key=lambda s: s.path), column.multi_label, column.declared)


def _usual_place(table: Path) -> str:
    """The table's own folder; but for one in annotations/, the images/ beside that."""
    beside = table.parent.with_name("images") if table.parent.name else table.parent
    return str(beside if beside.is_dir() and not any(read_tree(str(table.parent)).all_images()) else table.parent)


def _locate(sheet: Sheet, row: Row, split_column: int | None, finder: Finder) -> str | None:
    """The row's image, or the path at which it is missing. None for a row of totals or notes."""
    line, cells = row
    cell = cells[sheet.image_column]
    found = finder.find(cell)
    if len(found) > 1:  # train/1.jpg and test/1.jpg: the row's split or the table's name may tell
        hint = split_within(sheet.path.stem) if split_column is None else _split(sheet, row, split_column)
        found = [p for p in found if hint and hint in map(split_named, Path(p).relative_to(finder.root).parts)] or found
    if len(found) > 1:
        raise UserError(f"{sheet.path}:{line}: {cell!r} could be {listed(found, 3)}. Set data.images to one folder.")
    if found:
        return found[0]
    example = sheet.rows[0][1][sheet.image_column]
    is_note = cell.startswith("#") or re.match(r"(grand )?(total|sum|count)\b", cell, re.I)
    if not has_image_suffix(cell) and (is_note or not cell or has_image_suffix(example)):
        log.warning(f"{sheet.path.name}:{line} names no image, and is left out.")
        return None
    return os.path.normpath(os.path.join(finder.root, cell.replace("\\", "/")))


def _split_column(sheet: Sheet, free: list[int], data: Data) -> int | None:
    for column in free if len(free) > 1 or data.label_column else ():  # a lone column holds the labels
        title = folded(sheet.header[column])
        says_split = [split_named(cells[column]) for _, cells in sheet.rows if cells[column]]
        is_mostly_splits = "train" in says_split and says_split.count(None) <= len(says_split) / 10
        if title == "split" or title in _SPLIT_FLAGS or is_mostly_splits:
            return column
    return None


def _split(sheet: Sheet, row: Row, column: int | None) -> str:
    line, cells = row
    if column is None or not cells[column]:
        return "train"
    if answers := _SPLIT_FLAGS.get(folded(sheet.header[column])):
        return answers[0 if is_yes(cells[column]) else 1]
    if not (split := split_named(cells[column])):
        raise UserError(f"{sheet.path}:{line}: the split {cells[column]!r} is not train, val or test.")
    return split


def _group_column(sheet: Sheet, free: list[int], data: Data) -> int | None:
    if data.group:
        is_column = folded(data.group) in map(folded, sheet.header)
        return sheet.column(data.group, "group") if is_column else None
    for column in free if len(free) > 1 or data.label_column else ():
        if _GROUP_HEADER.fullmatch(folded(sheet.header[column])) and not holds_marks(sheet, column):
            log.info(f"Images with the same {sheet.header[column]!r} stay in one split.")
            return column
    return None
