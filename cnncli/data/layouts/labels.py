"""Reading labels from a sheet: one column of labels or label lists, or a 0/1 column for each label."""

import re
from dataclasses import dataclass

from cnncli.config.data import Data
from cnncli.data.layouts.sheet import Row, Sheet, folded
from cnncli.runtime.errors import UserError, listed
from cnncli.support.progress import log

_LABEL_HEADER = re.compile(r"(labels?|class(es)?|categor(y|ies)|tags?|targets?)(_names?)?")
_ID_HEADER = re.compile(r"|id|index|no\.?|#|unnamed:_0")
_YES = {"1", "1.0", "1,0", "true", "yes", "y", "x"}
_NO = {"0", "0.0", "0,0", "false", "no", "n", ""}

Labels = tuple[str, ...]


@dataclass(frozen=True)
class LabelColumn:
    labels: list[Labels]  # for each row
    multi_label: bool
    declared: Labels = ()


def is_yes(cell: str) -> bool:
    return cell.lower() in _YES


def holds_marks(sheet: Sheet, column: int) -> bool:
    return all(cells[column].lower() in _YES | _NO for _, cells in sheet.rows)


def read_labels(sheet: Sheet, rows: list[Row], columns: list[int], data: Data) -> LabelColumn:
    if len(columns) > 1 or isinstance(data.label_column, list):
        names = tuple(sheet.header[column] for column in columns)
        for line, cells in rows:
            if wrong := [c for c in columns if cells[c].lower() not in _YES | _NO]:
                raise UserError(f"{sheet.path}:{line}: {sheet.header[wrong[0]]} is {cells[wrong[0]]!r}, not 0 or 1.")
        if len(set(names)) < len(names):
            raise UserError(f"{sheet.path}: two columns have the same name. Rename one.")
        labels = [tuple(sheet.header[c] for c in columns if is_yes(cells[c])) for _, cells in rows]
        is_multi = data.task == "multi" or (data.task == "auto" and any(len(row) != 1 for row in labels))
        return LabelColumn(labels, is_multi, names if is_multi else ())
    cells = [row[columns[0]] for _, row in rows]
    labels = [_split(cell, data) for cell in cells]
    is_multi = data.task == "multi" or any(len(row) > 1 for row in labels)
    if data.task == "auto" and not data.label_separator:
        _refuse_doubtful_lists(sheet, dict(zip(cells, labels, strict=True)))
    _refuse_respellings(sheet, rows, labels)
    return LabelColumn(labels, is_multi)


def label_columns(sheet: Sheet, rows: list[Row], free: list[int], data: Data) -> list[int]:
    """`free` are the columns that have no other use."""
    if data.label_column:
        names = [data.label_column] if isinstance(data.label_column, str) else data.label_column
        return [sheet.column(name, "label_column") for name in names]
    values = {column: {cells[column].lower() for _, cells in rows} for column in free}
    named = [column for column in free if _LABEL_HEADER.fullmatch(folded(sheet.header[column]))]
    others = [c for c in free if values[c] != {""} and not _ID_HEADER.fullmatch(folded(sheet.header[c]))]
    all_marks = all(values[column] <= _YES | _NO for column in others)
    if len(named) == 1 and not (all_marks and len(others) > 1 and folded(sheet.header[named[0]]) != "label"):
        if len(others) > 1:
            log.info(f"Labels come from the column {sheet.header[named[0]]!r}.")
        return named
    # Columns that are 0 or 1 but for a few cells are taken too, so that the error can name those cells.
    nearly_marks = all(
        sum(cells[c].lower() in _YES | _NO for _, cells in rows) >= 0.75 * len(rows) and values[c] & _YES
        for c in others
    )
    if len(others) == 1 or (others and not named and (all_marks or nearly_marks)):
        return others
    if not others:
        raise UserError(f"{sheet.path} has no column of labels beside {sheet.header[sheet.image_column]!r}.")
    raise UserError(
        f"{sheet.path}: the labels could be in {listed((repr(sheet.header[c]) for c in others), 10)}. "
        "Set data.label_column to one column, or to a list of 0/1 columns."
    )


def _split(cell: str, data: Data) -> Labels:
    if re.fullmatch(r"\[[\d ]*\]", cell):
        parts = cell[1:-1].split()
    elif re.fullmatch(r"""\[.*\]|[({](['"].*)?[)}]""", cell):
        parts = ["".join(part) for part in re.findall(r"""'([^']*)'|"([^"]*)"|([^,;|'"]+)""", cell[1:-1])]
    elif data.label_separator:
        parts = cell.split(data.label_separator)
    else:
        parts = [cell] if data.task == "single" else re.split(r"[;,|]", cell)
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def _refuse_doubtful_lists(sheet: Sheet, cells: dict[str, Labels]) -> None:
    """The parts of true lists occur alone, or in more combinations than there are parts. Those of names do not."""
    lists = {cell: row for cell, row in cells.items() if len(row) > 1}
    parts, alone = {part for row in lists.values() for part in row}, {row[0] for row in cells.values() if len(row) == 1}
    only_commas = all(not re.search(r"""[;|'"\[]""", cell) for cell in lists)
    are_decimals = lists and all(re.fullmatch(r"\d+,[05]", cell) for cell in lists)  # grades, as in 1,5
    if are_decimals or (only_commas and len(lists) < len(parts) and not parts & alone):
        raise UserError(f"{sheet.path}: is {min(lists)!r} one label or several? Set data.task to single or multi.")
    if not lists and len({word for label in alone for word in label.split()}) < len(alone):
        raise UserError(
            f"{sheet.path}: is {max(alone, key=len)!r} one label or several? "
            "Set data.task to single, or data.label_separator to ' '."
        )


def _refuse_respellings(sheet: Sheet, rows: list[Row], labels: list[Labels]) -> None:
    spellings: dict[str, str] = {}
    for (line, _), row in zip(rows, labels, strict=True):
        for label in row:
            # A and a may well be two classes, but Cat and cat are hardly that, nor 1 and 1.0.
            key = re.sub(r"^(\d+)\.0+$", r"\1", label.casefold() if len(label) > 2 else label)
            if (first := spellings.setdefault(key, label)) != label:
                raise UserError(f"{sheet.path}:{line}: {label!r} is written {first!r} above. Use one spelling.")
