"""The columns that say which split a row is in, or that it is to be left out. Each is understood or refused."""

import re
from collections import Counter
from typing import NamedTuple

from cnncli.config.data import Data
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.tables.cells import LABEL_TITLE, MARKS, MISSING, NO, YES, folded, whole_number
from cnncli.data.layouts.tables.sheet import Sheet, column_titled
from cnncli.data.split_names import split_named, splits_among, splits_mentioned
from cnncli.runtime.errors import listed

UNUSED = "unused"

_SPLIT_TITLE = re.compile(r"(.*_)?(split|partition|k?fold)s?(_.*|\d+)?")
_MAYBE_SPLIT_TITLE = re.compile(r"((image|data|ml)_)?(set|subset|usage|use)")
_FLAG_WORDS = re.compile(r"^(use_)?(is|in|for)_|_(flag|set|image|img)$")
_LEAVE_OUT_TITLE = re.compile(r"excluded?|ignored?|skip(ped)?|discard(ed)?|deleted?|removed?|omit(ted)?|unusable")
_KEEP_TITLE = re.compile(r"keep|included?|usable|use")
_ABBREVIATIONS = {"tr": "train", "trn": "train", "va": "val", "vld": "val", "te": "test", "tst": "test"}
_UNASSIGNED = MISSING | {"unassigned", "trainval", "train_val"}
_FLAGS = YES | NO | MISSING
_NO_SPLIT = Choice("split_column", "none", "it says nothing about splits")


class RowSplits(NamedTuple):
    splits: list[str | None]  # for each line: train, val, test, UNUSED, or None where the table does not say
    columns: list[int]  # those that said so


def read_splits(sheet: Sheet, free: list[int], data: Data) -> RowSplits:
    """What the `free` columns of `sheet`, which have no other use, say of each line's split under `data`."""
    if data.split_column == "none":
        return RowSplits([None] * len(sheet.lines), [])
    values = {column: {value.lower() for value in set(sheet.values(column))} for column in free}
    chosen = column_titled(sheet.header, data.split_column, sheet.path) if data.split_column else None
    is_all_marks = all(own <= MARKS for own in values.values())
    said: dict[int, list[str | None]] = {}
    otherwise = None  # the split of a line that no flag claims
    for column in free:
        title, is_flag = _FLAG_WORDS.sub("", folded(sheet.header[column])), values[column] <= _FLAGS
        if is_flag and _LEAVE_OUT_TITLE.fullmatch(title):
            said[column] = [UNUSED if value.lower() in YES else None for value in sheet.values(column)]
        elif is_flag and _KEEP_TITLE.fullmatch(title):
            said[column] = [UNUSED if value.lower() in NO else None for value in sheet.values(column)]
        elif chosen not in (None, column):
            continue
        elif is_flag and not data.split_values and (split := _flagged(sheet, column, title, values, column == chosen)):
            said[column] = [split if value.lower() in YES else None for value in sheet.values(column)]
            otherwise = "test" if split == "train" else otherwise or "train"
        elif column == chosen or _holds_splits(title, values[column], len(free) == 1, is_all_marks):
            said[column] = list(map(_meanings(sheet, column, data).get, sheet.values(column)))
    splits = []
    for row, line in enumerate(sheet.lines):
        claims = {column: split for column in said if (split := said[column][row])}
        if len(set(claims.values())) > 1 and UNUSED not in claims.values():
            choices = (Choice("split_column", sheet.header[c], f"this row is {claims[c]}") for c in claims)
            raise Ambiguous(f"{sheet.path}:{line.number}: the columns give different splits.", choices)
        splits.append(UNUSED if UNUSED in claims.values() else next(iter(claims.values()), otherwise))
    return RowSplits(splits, list(said))


def _flagged(sheet: Sheet, column: int, title: str, values: dict[int, set[str]], is_chosen: bool) -> str | None:
    """The split that a yes in this column of yes and no stands for, if it is a flag and no label."""
    written, share = sheet.header[column], sum(v.lower() in YES for v in sheet.values(column)) / len(sheet.lines)
    if title == "train_test_split" and share >= 0.4:
        return "train"  # train_test_split.txt, as CUB-200 and the sets modelled on it have it
    if not (split := split_named(title)) or is_chosen or title != folded(written):
        return split
    # A bare title may as well be a label: `train` among vehicles, or `valid` beside `invalid`.
    marks = [other for other in values if other != column and values[other] <= MARKS and values[other] & YES]
    if any(split_named(sheet.header[other]) for other in marks):
        return split
    is_label_complete = bool(marks) and all(
        sum(cells[c].lower() in YES for c in marks) == 1 for _, cells in sheet.lines
    )
    has_label = is_label_complete or any(LABEL_TITLE.fullmatch(folded(sheet.header[other])) for other in values)
    if title != "valid" and (has_label or not marks):
        return split
    if title in ("train", "valid") and not has_label:
        return None
    flag = Choice("split_column", written, f"a yes puts the row in the {split} split")
    raise Ambiguous(f"{sheet.path}: does the column {written!r} mark a split?", [flag, _NO_SPLIT])


def _holds_splits(title: str, values: set[str], is_alone: bool, is_among_marks: bool) -> bool:
    if values <= _FLAGS and len(values) > 1 and len(splits_mentioned(title)) > 1:
        return True
    if title in ("flag", "flagged"):  # among other 0/1 columns, it may be a label
        return values <= _FLAGS and len(values) > 1 and not is_among_marks
    values = values - _UNASSIGNED
    named = {split for value in values if (split := split_named(value))}
    if LABEL_TITLE.fullmatch(title) or not values:
        return False
    if _SPLIT_TITLE.fullmatch(title) or split_named(title):
        return bool(named) or (len(values) > 1 and not (is_alone and title == "fold"))
    if _MAYBE_SPLIT_TITLE.fullmatch(title):
        return bool(named) or (1 < len(values) <= 3 and not is_alone)
    if all(map(split_named, values)):
        return named != {"val"} or values != {"valid"}
    return "train" in named and (len(named) > 1 or (len(values) <= 3 and not is_alone))


def _meanings(sheet: Sheet, column: int, data: Data) -> dict[str, str]:
    """The split of each value in a column of splits."""
    title, counts = sheet.header[column], Counter(sheet.values(column))
    given = {whole_number(value) or value.lower(): split for value, split in (data.split_values or {}).items()}
    meanings = {value: _ABBREVIATIONS[value.lower()] for value in counts if value.lower() in _ABBREVIATIONS}
    meanings |= splits_among(counts)
    meanings |= {value: given[key] for value in counts if (key := whole_number(value) or value.lower()) in given}
    unknown = [value for value, _ in counts.most_common() if value not in meanings and value.lower() not in _UNASSIGNED]
    if not unknown or not given.keys().isdisjoint(whole_number(value) or value.lower() for value in counts):
        return dict.fromkeys(unknown, "train") | meanings
    # The largest part is most likely the one to train on.
    held_out = sorted(unknown if "train" in meanings.values() else unknown[1:] or unknown)
    readings = [{held_out[-1]: "test"}, {held_out[0]: "val"}, dict.fromkeys(held_out, UNUSED)]
    if len(held_out) == 2:
        readings.insert(0, {held_out[0]: "val", held_out[1]: "test"})
    choices = [
        Choice("split_values", reading, ", ".join(f"{counts[v]:,} {split}" for v, split in reading.items()))
        for reading in readings
    ]
    line = sheet.lines[sheet.values(column).index(unknown[0])].number
    raise Ambiguous(
        f"{sheet.path}:{line}: the column {title!r} looks like a split or a flag, but has {listed(map(repr, unknown))} "
        "in place of train, val or test.",
        [*choices, _NO_SPLIT],
    )
