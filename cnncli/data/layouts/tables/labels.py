"""Reading labels from a table: one column of labels or label lists, or a 0/1 column for each label."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.tables.cells import MARKS, MISSING, NO, UNCERTAIN, YES, clean, folded, missing_among
from cnncli.data.layouts.tables.label_columns import Columns
from cnncli.data.layouts.tables.rows import Row, Table
from cnncli.data.origins import NO_LABELS
from cnncli.runtime.errors import UserError
from cnncli.support.text import csv_cell

# Under these titles a blank may mean that the image shows none of the labels.
_MAY_BE_NONE = re.compile(r"(.*_)?(labels|tags|classes|categories|findings?|defects?|faults?|damage|diseases?)")

Labels = tuple[str, ...]


class Answer(NamedTuple):
    labels: Labels
    uncertain: Labels = ()


@dataclass(frozen=True)
class Answers:
    rows: list[Answer | None]  # None for a row that nobody labelled
    multi_label: bool
    asked: Labels = ()  # the labels that have a 0/1 column
    separator: str | None = None  # an unusual one, which the table was found to use

    @property
    def classes(self) -> set[str]:
        return {label for answer in set(self.rows) if answer for label in answer.labels}


def read_labels(table: Table, columns: Columns, data: Data, known: Collection[str]) -> Answers:
    """The labels in these `columns` of `table`, under `data`. `known` names the classes found elsewhere."""
    if columns.are_marks:
        answers = _marks(table, columns.numbers, data)
    elif table.origin_column is not None:
        answers = _label_file(table.values(columns.numbers[0]), data)
    else:
        answers = _names(table, columns.numbers[0], data, known)
    for row, answer in zip(table.rows, answers.rows, strict=True) if data.task == "single" else ():
        if answer and len(answer.labels) > 1:
            raise UserError(f"{row.where}: the row has several labels, but data.task is single.")
    return answers


def _label_file(cells: list[str], data: Data) -> Answers:
    """`cnn label` wrote these cells, so they are taken literally."""
    names = {cell: tuple(filter(None, map(str.strip, csv_cell(cell).split(";")))) for cell in set(cells)}
    answers = {cell: Answer(()) if cell == NO_LABELS else Answer(row) for cell, row in names.items() if row}
    is_multi = data.task == "multi" or (data.task == "auto" and any(len(a.labels) != 1 for a in answers.values()))
    return Answers([answers.get(cell) for cell in cells], is_multi)


def _marks(table: Table, columns: list[int], data: Data) -> Answers:
    titles = [table.header[column] for column in columns]
    if len(set(titles)) < len(titles):
        raise UserError(f"{table.files[0]}: two columns have the same name. Rename one.")
    marks = [tuple(row.cells[column].lower() for column in columns) for row in table.rows]
    patterns = dict(zip(reversed(marks), reversed(table.rows), strict=True))  # each with its first row
    for pattern, row in sorted(patterns.items(), key=lambda item: item[1].line):
        if wrong := [column for column, mark in zip(columns, pattern, strict=True) if mark not in MARKS]:
            raise UserError(f"{row.where}: {table.header[wrong[0]]} is {row.cells[wrong[0]]!r}, not 0 or 1.")
    written = {mark for pattern in patterns for mark in pattern}
    # Where there is neither a 0 nor a blank, -1 is the table's way to say no.
    unsure = UNCERTAIN | (MISSING - {"", "-", "\u2013", "\u2014"}) if written & (NO | {""}) else {"?"} | MISSING - {"-"}
    names = [title for title in titles if title.lower() not in ("unlabeled", "unlabelled")]  # Roboflow adds one

    def answer(pattern: tuple[str, ...]) -> Answer | None:
        yes, maybe = (tuple(t for t, m in zip(titles, pattern, strict=True) if m in kind) for kind in (YES, unsure))
        is_blank = all(mark in MISSING for mark in pattern)
        return None if is_blank or not set(yes) <= set(names) else Answer(yes, maybe)

    answers = {pattern: answer(pattern) for pattern in patterns}
    is_multi = data.task == "multi" or (
        data.task == "auto" and any(a and (len(a.labels) > 1 or a == Answer(())) for a in answers.values())
    )
    if data.task == "auto" and any(a and a.labels and a.uncertain for a in answers.values()):
        is_multi = True  # one label, and perhaps another
    rows = [answers[pattern] for pattern in marks]
    if is_multi and not written & (NO | UNCERTAIN):  # a table of ticks has no other way to say "none of them"
        rows = _blanks_as_negatives(table.rows, rows, [not any(pattern) for pattern in marks])
    return Answers(rows, is_multi, tuple(names))


def _names(table: Table, column: int, data: Data, known: Collection[str]) -> Answers:
    cells, path = table.values(column), table.files[0]
    missing = missing_among(cells, known)
    distinct = set(cells) - missing
    separator = data.label_separator
    if not separator and data.task != "single" and _are_parted_by_spaces(distinct, known):
        separator = " "
    labels = {cell: (cell,) if cell in known else _split(cell, separator, data.task) for cell in distinct}
    is_multi = data.task == "multi" or (data.task == "auto" and any(len(row) > 1 for row in labels.values()))
    if data.task == "auto" and not separator and not known:
        _refuse_doubtful_lists(str(path), labels)
    _refuse_respellings(table.rows, cells, labels)
    answers = {cell: Answer(row) for cell, row in labels.items()}
    rows = [answers.get(cell) for cell in cells]
    if is_multi:
        rows = _blanks_as_negatives(table.rows, rows, [not cell for cell in cells])
    elif data.task == "auto" and (len(answers) == 1 or _MAY_BE_NONE.fullmatch(folded(table.header[column]))):
        for row, cell in zip(table.rows, cells, strict=True):
            if (not cell or labels.get(cell) == ()) and row.split != "test":
                choices = Choice("task", "single", "it is unlabelled"), Choice("task", "multi", "it shows none of them")
                raise Ambiguous(f"{row.where}: the row has no label.", choices)
    return Answers(rows, is_multi, separator=separator)


def _blanks_as_negatives(rows: list[Row], answers: list[Answer | None], are_blank: list[bool]) -> list[Answer | None]:
    """But a split that is blank throughout has had its answers withheld."""
    answered = {row.split for row, answer in zip(rows, answers, strict=True) if answer}
    return [
        Answer(()) if is_blank and row.split in answered else answer
        for row, answer, is_blank in zip(rows, answers, are_blank, strict=True)
    ]


def _split(cell: str, separator: str | None, task: str) -> Labels:
    if cell.startswith(("[", '{"')):
        with suppress(ValueError, KeyError, TypeError):
            content = json.loads(cell)  # Label Studio writes several labels as {"choices": [...]}
            return tuple(
                dict.fromkeys(clean(str(name)) for name in (content["choices"] if cell[0] == "{" else content))
            )
    if re.fullmatch(r"\[[\d ]*\]", cell):
        parts = cell[1:-1].split()
    elif re.fullmatch(r"""\[.*\]|[({](['"].*)?[)}]""", cell):
        parts = ["".join(part) for part in re.findall(r"""'([^']*)'|"([^"]*)"|([^,;|'"]+)""", cell[1:-1])]
    elif separator:
        parts = cell.split(separator)
    else:
        parts = [cell] if task == "single" else re.split(r"[;,|]", cell)
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def _are_parted_by_spaces(cells: set[str], known: Collection[str]) -> bool:
    """The words of true lists are labels on their own, or come in far more combinations than there are words."""
    lists = [cell.split() for cell in cells if " " in cell and cell not in known]
    if not lists or any(re.search(r"[;,|\[{]", cell) for cell in cells):
        return False
    words = {word for row in lists for word in row}
    if known:
        return words <= set(known)
    is_varied = len(lists) >= 2 * len(words) and len(set(map(len, lists))) >= 3
    return is_varied or (len(lists) >= 3 and len(words & cells) >= 0.8 * len(words))


def _refuse_doubtful_lists(path: str, cells: dict[str, Labels]) -> None:
    """The parts of true lists occur alone, or in more combinations than there are parts. Those of names do not."""
    lists = {cell: row for cell, row in cells.items() if len(row) > 1}
    parts, alone = {part for row in lists.values() for part in row}, {row[0] for row in cells.values() if len(row) == 1}
    only_commas = all(not re.search(r"""[;|'"\[]""", cell) for cell in lists)
    are_decimals = lists and all(re.fullmatch(r"\d+,[05]|0,\d+", cell) for cell in lists)  # grades, as in 1,5
    one = Choice("task", "single", "one")
    if are_decimals or (only_commas and len(lists) < len(parts) and not parts & alone):
        raise Ambiguous(f"{path}: is {min(lists)!r} one label or several?", [one, Choice("task", "multi", "several")])
    words = {word for label in alone for word in label.split()}
    are_numbers = all(map(str.isdigit, words)) and any(" " in label for label in alone)
    if not lists and not any(cell.startswith("[") for cell in cells) and (len(words) < len(alone) or are_numbers):
        several = Choice("label_separator", " ", "several")
        raise Ambiguous(f"{path}: is {max(sorted(alone), key=len)!r} one label or several?", [one, several])


def _refuse_respellings(rows: list[Row], cells: list[str], labels: dict[str, Labels]) -> None:
    spellings: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        for label in labels.get(cell, ()):
            # A and a may well be two classes, but Cat and cat are hardly that.
            if len(label) > 2 and (first := spellings.setdefault(label.casefold(), label)) != label:
                where = rows[cells.index(cell)].where
                raise UserError(f"{where}: {label!r} is written {first!r} above. Use one spelling.")
