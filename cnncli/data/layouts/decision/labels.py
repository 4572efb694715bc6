"""Which tables give the labels, and whether the folders still count beside them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.config.data.reading import as_list
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.decision.records import Layout, Request
from cnncli.data.layouts.decision.rivals import table_choices
from cnncli.data.layouts.tables.cells import folded, whole_number
from cnncli.data.layouts.tables.label_columns import Candidates, Certainty, Columns, find_label_columns, folder_names
from cnncli.data.layouts.tables.labels import Answer, Answers, read_labels
from cnncli.data.layouts.tables.rows import Row, Table
from cnncli.data.reading import TableSettings
from cnncli.runtime.errors import UserError, listed, suggest


class Labelling(NamedTuple):
    table: Table
    columns: Columns
    answers: Answers

    def __str__(self) -> str:
        columns = "the 0/1 columns" if self.columns.are_marks else f"column {self.columns.setting(self.table)!r}"
        return f"{columns} of {self.table.name}"

    def settings(self, is_given: bool) -> TableSettings:
        image_column = self.table.header[self.table.image_column]
        return TableSettings(image_column, self.columns.setting(self.table), self.answers.separator, is_given)


def choose_labellings(tables: list[Table], layout: Layout, request: Request) -> list[Labelling]:
    """Those `tables` that give labels, given the `layout` and the `request`. The training table comes first."""
    data = request.data
    if data.labels != "auto":
        return []
    if request.trained and not data.label_separator:
        data = data.model_copy(update={"label_separator": request.trained.label_separator})

    def candidates(table: Table, known: Collection[str]) -> Candidates:
        if not known and not any(row.image in layout.labels for row in table.rows):
            known = set(layout.labels.values())  # as for a test table beside class folders for training
        return find_label_columns(table, data, known, request.trained, layout.labels)

    def labelling(table: Table, found: Candidates, known: Collection[str]) -> Labelling:
        _refuse_rivals(table, found, layout)
        return Labelling(table, found.readings[0], read_labels(table, found.readings[0], data, known))

    tables = sorted(tables, key=lambda table: (_is_held_out(table, layout), -len(table.rows)))
    weighed = [(table, candidates(table, request.known)) for table in tables]
    weighed = [(table, found) for table, found in weighed if _counts_as_labels(table, found, layout)]
    _refuse_absent_columns(tables, request, is_any_found=bool(weighed))
    # The surest training tables lead. Any other must then speak of the same classes, or say that it holds labels:
    # a test table that lacks the labels still has other columns.
    weighed = [pair for pair in weighed if not _is_held_out(pair[0], layout)] or weighed
    best = max((found.certainty for _, found in weighed), default=Certainty.CERTAIN)
    leading = [(table, found) for table, found in weighed if found.certainty == best]
    labellings: list[Labelling] = []
    classes = set(request.known)
    for table, found in leading:
        labellings.append(labelling(table, found, classes))
        classes |= {*labellings[-1].answers.classes, *labellings[-1].answers.asked}
    for table in (table for table in tables if classes and all(table is not own.table for own in labellings)):
        if (found := candidates(table, classes)).readings and found.certainty == Certainty.CERTAIN:
            labellings.append(labelling(table, found, classes))
    return labellings


def _is_held_out(table: Table, layout: Layout) -> bool:
    return all((row.split or layout.splits.get(row.image)) in ("val", "test") for row in table.rows)


def _counts_as_labels(table: Table, found: Candidates, layout: Layout) -> bool:
    """Beside class folders, a table that nothing speaks for only adds facts about the images."""
    if not found.readings or found.certainty >= Certainty.NAMED:
        return bool(found.readings)
    if not layout.has_classes:
        return found.certainty == Certainty.PLAUSIBLE or not (layout.labels or _is_held_out(table, layout))
    covered = sum(row.image in layout.labels for row in table.rows)
    return found.certainty == Certainty.PLAUSIBLE and covered > len(layout.labels) / 2


def _refuse_rivals(table: Table, found: Candidates, layout: Layout) -> None:
    choices = [columns.choice(table) for columns in found.readings]
    if layout.has_classes and (found.certainty < Certainty.NAMED or len(choices) > 1):
        choices.append(Choice("labels", "folders", f"not the table: {listed(sorted(set(layout.labels.values())), 4)}"))
    if len(choices) > 1:
        raise Ambiguous(f"{table.files[0]}: the labels can be read in {len(choices)} ways.", choices)


def _refuse_absent_columns(tables: list[Table], request: Request, is_any_found: bool) -> None:
    data, trained = request.data, request.trained
    titles = list(dict.fromkeys(title for table in tables for title in table.header))
    wanted = {key: as_list(getattr(data, key)) for key in ("image_column", "label_column", "split_column")}
    for key, names in wanted.items() if tables and not (request.known and is_any_found) else ():
        for name in (name for name in names if name != "none" and folded(name) not in map(folded, titles)):
            raise UserError(f"{tables[0].files[0]} has no column {name!r} (data.{key}). {suggest(name, titles)}")
    if trained and trained.is_given and not is_any_found:
        for table in tables:
            if (found := find_label_columns(table, data, request.known, None, {})).readings:
                question = (
                    f"The model was trained on {trained.label_column!r}, and {table.files[0]} has no such column."
                )
                raise Ambiguous(question, (columns.choice(table) for columns in found.readings))


def with_class_names(labelling: Labelling, layout: Layout, request: Request, used: set[Path]) -> Labelling:
    """The `labelling` with its numbered classes named, as the `layout`'s folders or a list of classes name them.

    The numbers stay if the `request` knows them as classes. A list that gives the names is added to `used`.
    """
    table, columns, answers = labelling
    numbers = {label: whole_number(label) for label in answers.classes}
    if columns.are_marks or not all(numbers.values()):
        return labelling
    namings: dict[Path | None, Mapping[str, str]] = {}
    if layout.has_classes and not answers.multi_label:
        namings[None] = folder_names(table, columns.numbers[0], layout.labels)
    for path, names in layout.class_names.items():
        keyed = {key: name for number, name in names.items() if (key := whole_number(number))}
        if "0" in keyed and "0" not in numbers.values() and str(len(keyed)) in numbers.values():  # a list, from 1
            keyed = {str(int(key) + 1): name for key, name in keyed.items()}
        is_naming = len(set(keyed.values())) == len(keyed) and not any(map(whole_number, keyed.values()))
        if is_naming and re.search("label|class|name|synset|categor|map", path.stem, re.I):
            namings[path] = {label: keyed[key] for label, key in numbers.items() if key in keyed}
    known = {whole_number(name) or name for name in request.known}
    fitting = {
        path: names
        for path, names in namings.items()
        if numbers.keys() <= names.keys() and (not known or not known.isdisjoint(names.values()))
    }
    if not fitting or known & set(numbers.values()):
        return labelling
    names = next(iter(fitting.values()))
    used.update(path for path in fitting if path and fitting[path] == names)
    rows = [answer and Answer(tuple(names[label] for label in answer.labels)) for answer in answers.rows]
    return Labelling(table, columns, replace(answers, rows=rows))


def answers_by_image(
    labellings: list[Labelling], tables: list[Table], data: Data, multi_label: bool
) -> dict[str, Answer | None]:
    """Each image's labels from the `labellings`. Where they disagree, the error offers a choice among `tables`.

    With `multi_label`, a label that a table has no column for is uncertain. `data.task` may join repeated rows.
    """
    every = dict.fromkeys(label for own in labellings for label in (*own.answers.asked, *sorted(own.answers.classes)))
    found: dict[str, tuple[Answer | None, Row]] = {}
    for table, _, answers in labellings:
        unasked = tuple(label for label in every if label not in answers.asked) if answers.asked and multi_label else ()
        for row, answer in zip(table.rows, answers.rows, strict=True):
            answer = answer and Answer(answer.labels, answer.uncertain + unasked)
            earlier, first = found.get(row.image, (None, row))
            if earlier and answer and _spelled(earlier) != _spelled(answer):
                name = row.cells[table.image_column]
                if first.file != row.file:
                    question = f"{row.where} and {first.where} give {name} different labels."
                    raise Ambiguous(question, table_choices(tables, [first.file, row.file]))
                if data.task != "multi":
                    question = (
                        f"{row.where}: {name} has another label in line {first.line}. Correct one, unless both hold."
                    )
                    raise Ambiguous(question, [Choice("task", "multi", "it has both labels")])
                labels = tuple(dict.fromkeys(earlier.labels + answer.labels))
                earlier = Answer(labels, tuple(label for label in earlier.uncertain if label not in labels))
            found[row.image] = earlier or answer, first if earlier else row
    return {image: answer for image, (answer, _) in found.items()}


def _spelled(answer: Answer) -> set[str]:
    return {whole_number(label) or label for label in answer.labels}


def folders_hold_labels(answers: Mapping[str, Answer | None], layout: Layout, multi_label: bool) -> bool:
    """Whether the `layout`'s folders are classes, or the tables' `answers` (perhaps `multi_label`) show otherwise."""
    pairs = [(_spelled(a), layout.labels[image]) for image, a in answers.items() if a and image in layout.labels]
    if not pairs:
        return not any(answers.values()) or layout.has_classes
    classes = {whole_number(name) or name for name in set(layout.labels.values())}
    agreeing = sum(labels == {whole_number(folder) or folder} for labels, folder in pairs)
    # A short table may hold nothing but corrections.
    is_corrections = len(pairs) < len(layout.labels) / 2 and any(labels & classes for labels, _ in pairs)
    return not multi_label and (agreeing > len(pairs) / 2 or is_corrections)
