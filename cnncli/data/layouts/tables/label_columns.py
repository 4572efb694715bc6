"""Which of a table's columns hold its labels, and how sure that is."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.config.data.reading import as_list
from cnncli.data.layouts.ambiguity import Choice
from cnncli.data.layouts.tables.cells import IDENTITY_WORDS, LABEL_TITLE, MARKS, MISSING, YES, folded, whole_number
from cnncli.data.layouts.tables.rows import Table
from cnncli.data.reading import TableSettings
from cnncli.data.split_names import splits_mentioned
from cnncli.runtime.errors import listed

LABELS_FILE = re.compile(r"label|annot|ground.?truth|(?<![a-z])gt(?![a-z])|class|target|solution|diagnos|grade", re.I)

_LIKELY_TITLE = re.compile(
    r"(.*_)?labels?|(label|class|category|target)_?(id|idx|index|no|num|number)|(label|class)name"
    r"|cls|dx|diagnosis|choices?|findings?|emotion|ground_truth|gt"
)
# What people classify. A table may have several of these, so they do not settle which column is meant.
_SUBJECT_TITLE = re.compile(
    r"(.*_)?(species|breed|variety|genus|kind|type|disease|defect|grade|level|stage|severity|style|sentiment|outcome)"
)
_CORRECTED_TITLE = re.compile(r"correct|fix|new|final|true|review|revis|clean|verif|relabel")
_PREDICTED_TITLE = re.compile(r"pred|suggest|guess|model")
_ID_TITLE = re.compile(r"|id|index|idx|no|nr|unnamed_\d+|key")
# What tables say about an image, other than what it shows.
_METADATA_TITLE = re.compile(
    r"(.*_)?(sex|gender|age|site|hospital|institution|cent(er|re)|source|dataset|location|locali[sz]ation|view|position"
    r"|projection|laterality|modality|scanner|device|manufacturer|date|time|timestamp|year|at|width|height|size|format"
    r"|url|licen[sc]e|author|photographer|annotator|notes?|comments?|caption|confidence|folder|path|file|filename|race"
    rf"|ethnicity|hash|md5|checked|[xy]_?(min|max)|({IDENTITY_WORDS})(_?(id|no|number))?|id)(_approx)?"
    r"|frontal_lateral|ap_pa|roi_.*|anatom.*"
)
_REMARK_TITLE = re.compile(r"is_.*|flag(ged)?|verified|checked|reviewed|difficult|duplicate|augmented|valid")
_ENOUGH_ROWS = 12  # to tell a column of classes, whose values repeat, from one of names or measurements


class Certainty(IntEnum):
    POSSIBLE = 0  # nothing speaks for these columns, but there are no others
    PLAUSIBLE = 1  # their values look like classes
    NAMED = 2  # and the name of the file or column suggests labels
    CERTAIN = 3  # their titles, the settings or classes known from elsewhere say so


class Columns(NamedTuple):
    """One way to read labels: a column of names, or a 0/1 column for each label."""

    numbers: list[int]
    are_marks: bool = False

    def setting(self, table: Table) -> str | list[str]:
        titles = [table.header[column] for column in self.numbers]
        return titles if self.are_marks else titles[0]

    def choice(self, table: Table) -> Choice:
        values = [value for value, _ in Counter(table.values(self.numbers[0])).most_common()]
        meaning = f"a label for each of these {len(self.numbers)} columns" if self.are_marks else listed(values, 4)
        return Choice("label_column", self.setting(table), meaning)


class Candidates(NamedTuple):
    readings: list[Columns]  # several if the table is ambiguous
    certainty: Certainty = Certainty.CERTAIN


def find_label_columns(
    table: Table, data: Data, known: Collection[str], trained: TableSettings | None, by_folder: Mapping[str, str]
) -> Candidates:
    """The ways to read labels from a table.

    Args:
        table: The table.
        data: The user's settings.
        known: Classes that a model or another table has.
        trained: How the table that a model was trained on was read.
        by_folder: The label that each image's folder or file name gives it.
    """
    if data.label_column:
        return _titled(table, data.label_column)
    if table.origin_column is not None:
        return _titled(table, "label")
    if trained and trained.label_column and (trained.is_given or isinstance(trained.label_column, str)):
        as_trained = _titled(table, trained.label_column)
        if as_trained.readings or trained.is_given:
            return as_trained

    titles = {column: folded(table.header[column]) for column in table.free}
    values = {column: Counter(table.values(column)) for column in table.free}
    filled = [c for c in table.free if any(v.lower() not in MISSING for v in values[c])]
    filled = [column for column in filled if not _is_id(titles[column], values[column])]
    marks = [column for column in filled if _holds_marks(values[column])]
    if len(marks) < len(filled):
        marks = [column for column in marks if not _METADATA_TITLE.fullmatch(titles[column])]
    named = [column for column in filled if LABEL_TITLE.fullmatch(titles[column])]
    if marks == filled and len(marks) > 1 and "label" not in titles.values() and _are_labels_among(table, marks, named):
        named = []  # a class that happens to be called "target" or "tag"
    likely = [c for c in filled if _LIKELY_TITLE.fullmatch(titles[c]) and not _PREDICTED_TITLE.search(titles[c])]
    if titled := named or [column for column in likely if column not in marks or len(marks) == 1]:
        rivals = [
            c for c in filled if _CORRECTED_TITLE.search(titles[c]) and _share(values[c], values[titled[0]]) > 0.3
        ]
        return Candidates(_distinct(table, [*titled, *(c for c in rivals if c not in marks)], known))

    if any(table.header[column] in known for column in marks):
        return Candidates([Columns(marks, are_marks=True)])
    plausible = [c for c in filled if not _METADATA_TITLE.fullmatch(titles[c]) and _repeats(values[c])]
    if of_known := [column for column in plausible if _share(values[column], known) > 0.5]:
        return Candidates(_distinct(table, of_known, known))
    varied = [c for c in plausible if (len(values[c]) > 1 or len(filled) == 1) and (c not in marks or len(marks) == 1)]
    agreeing = [column for column in varied if folder_names(table, column, by_folder)]
    if agreeing and (len(_distinct(table, varied, known)) == 1 or titles[agreeing[0]].isdigit()):
        return Candidates(_distinct(table, agreeing, known))

    readings = [*_mark_readings(marks, titles), *_distinct(table, varied, known)]
    if readings:
        is_named = any(LABELS_FILE.search(file.stem) or splits_mentioned(file.stem) for file in table.files)
        is_named |= any(_SUBJECT_TITLE.fullmatch(titles[column]) for column in varied)
        is_one_hot = len(marks) > 1 and all(_yeses(row.cells, marks) <= 1 for row in table.rows)
        return Candidates(readings, Certainty.NAMED if is_named or is_one_hot else Certainty.PLAUSIBLE)
    return Candidates([Columns([column]) for column in filled if _repeats(values[column])], Certainty.POSSIBLE)


def folder_names(table: Table, column: int, by_folder: Mapping[str, str]) -> dict[str, str]:
    """The label in `by_folder` that goes with each value in a `column` of `table`; empty unless one to one."""
    pairs = {(row.cells[column], by_folder[row.image]) for row in table.rows if row.image in by_folder}
    names = dict(pairs)
    return names if len(pairs) == len(names) == len(set(names.values())) > 1 else {}


def _mark_readings(marks: list[int], titles: dict[int, str]) -> list[Columns]:
    """Among 0/1 columns, `is_blurry` or `verified` may be one more label, or a remark about the image."""
    labels = [column for column in marks if not _REMARK_TITLE.fullmatch(titles[column])]
    ways = [labels, marks] if 1 < len(labels) < len(marks) else [marks]
    return [Columns(columns, are_marks=True) for columns in ways if len(columns) > 1]


def _titled(table: Table, titles: str | list[str]) -> Candidates:
    columns = [column for title in as_list(titles) if (column := table.column(title)) is not None]
    return Candidates([Columns(columns, isinstance(titles, list))] if columns else [])


def _is_id(title: str, values: Counter[str]) -> bool:
    """The values must differ too, since a class may be called `no`, and a whale's name be under `Id`."""
    return not title or (bool(_ID_TITLE.fullmatch(title)) and len(values) > values.total() * 0.9)


def _holds_marks(values: Counter[str]) -> bool:
    """A few other cells do not matter here, so that the error can name them."""
    marks = sum(count for value, count in values.items() if value.lower() in MARKS)
    blanks = sum(count for value, count in values.items() if value.lower() in MISSING)
    others = values.total() - marks
    return not others or (others <= (marks - blanks) / 10 and any(value.lower() in YES for value in values))


def _are_labels_among(table: Table, marks: list[int], named: list[int]) -> bool:
    """Whether the 0/1 columns are all labels, and not one label (`target`) with some facts beside it."""
    return any(c not in named and not _METADATA_TITLE.fullmatch(folded(table.header[c])) for c in marks)


def _yeses(cells: list[str], columns: list[int]) -> int:
    return sum(cells[column].lower() in YES for column in columns)


def _repeats(values: Counter[str]) -> bool:
    if values.total() < _ENOUGH_ROWS or len(values) <= values.total() / 2:
        return not (len(values) > 20 and all(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*|\d+\.0|", value) for value in values))
    parts = {part for value in values for part in re.split(r"[;,|]", value)}
    return len(parts) <= values.total() / 2 and not all(part.replace(".", "").isdigit() for part in parts)


def _share(values: Counter[str], classes: Collection[str]) -> float:
    """The share of the filled cells that hold only these classes."""
    names = {whole_number(name) or name for name in classes}

    def is_known(value: str) -> bool:
        parts = [part for part in re.split(r"""[;,|\[\]'" ]+""", value) if part]
        return (whole_number(value) or value) in names or (bool(parts) and all(part in names for part in parts))

    filled = {value: count for value, count in values.items() if value.lower() not in MISSING}
    return sum(count for value, count in filled.items() if is_known(value)) / max(1, sum(filled.values()))


def _distinct(table: Table, columns: list[int], known: Collection[str]) -> list[Columns]:
    """A class's number and its name are one reading. The known classes stand for it, or else the names."""

    def preference(column: int) -> tuple[float, bool]:
        values = Counter(table.values(column))
        return -_share(values, known), all(map(whole_number, filter(None, values)))

    kept: list[int] = []
    for column in sorted(dict.fromkeys(columns), key=preference):
        own = table.values(column)
        pairs = (set(zip(own, table.values(other), strict=True)) for other in kept)
        if len(set(own)) == len(own) or not any(len(p) == len(set(own)) == len({b for _, b in p}) for p in pairs):
            kept.append(column)
    return [Columns([column]) for column in sorted(kept)]
