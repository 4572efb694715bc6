"""What the text in a cell or a column's title means."""

import re
from collections.abc import Collection, Iterable

from cnncli.data.manifest import canonical
from cnncli.data.split_names import words

YES = {"1", "1.0", "1,0", "1.00", "true", "yes", "y", "x", "t"}
NO = {"0", "0.0", "0,0", "0.00", "false", "no", "n", "f"}
UNCERTAIN = {"-1", "-1.0", "-1,0", "?"}
# What spreadsheets, pandas, R and people write where there is no value.
MISSING = {"", "?", "-", "--", "\u2013", "\u2014", "na", "n/a", "nan", "null", "<na>", "unlabeled", "unlabelled"}
MISSING |= {"#n/a", "#na", "#value!", "#ref!", "#name?", "#div/0!", "#null!", "#num!"}
MARKS = YES | NO | UNCERTAIN | MISSING

LABEL_TITLE = re.compile(r"(labels?|class(es)?|categor(y|ies)|tags?|targets?)(_names?)?")
# Columns of which many images share a value because they show the same thing.
IDENTITY_WORDS = (
    "patient|pat|pt|subject|subj|participant|person|individual|animal|donor|case|study|series|exam|visit|lesion|slide"
    "|wsi|specimen|video|vid|clip|seq|sequence|track|session|burst|group|camera"
)

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad")) | {0xA0: " "}
_WHOLE_NUMBER = re.compile(r"(\d{1,30})(\.0+)?")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+0[0-5]")


def clean(cell: str) -> str:
    """The cell without stray spaces and invisible characters, and with 1 for the 1.000e+00 of numpy.savetxt."""
    cell = cell.strip() if cell.isascii() else canonical(cell.translate(_INVISIBLE))
    return f"{float(cell):g}" if cell[-4:-1] in ("e+0", "E+0") and _EXPONENT.fullmatch(cell) else cell


def folded(title: str) -> str:
    """One spelling of a `title` for `Class ID`, `ClassId` and `class_id`."""
    return "_".join(words(title))


def whole_number(text: str) -> str | None:
    """One spelling for 7, 007 and 7.0. None for any other text."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return str(int(match[1])) if match else None


def missing_among(values: Iterable[str], known: Collection[str]) -> set[str]:
    """Those of a label column's `values` that stand for no label. None of the `known` classes does."""
    values = set(values)
    missing = {value for value in values if value.lower() in MISSING}
    others = values - missing
    if any(not value.isdigit() for value in others) and all(
        len(v) == 1 or (len(v) < 4 and v.isupper()) for v in others
    ):
        missing -= {"NA", "-"}  # a code among codes, as beside EU, or a sign among signs
    if "0" in map(whole_number, others) and len(others) > 2:
        missing |= others & UNCERTAIN  # beside classes that count from 0
    return missing - set(known)
