"""Groups: the images that show the same patient, part or scene, as far as the data says so."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from cnncli.data.layouts.tables.cells import IDENTITY_WORDS, MARKS, MISSING, folded, whole_number
from cnncli.data.layouts.tables.rows import Table
from cnncli.data.manifest import Sample
from cnncli.data.reading import Evidence
from cnncli.data.tree import shared_folder
from cnncli.layers.options import ConfigError
from cnncli.runtime.dicom import patient_hash

BY_FOLDER = ("folder", "subfolder", "sub-folder")

_GROUP_TITLE = re.compile(r"(group|patient|subject|camera)(_?id)?")
_ID = r"_?(id|uid|no|nr|num|number|code|name|key)"
_IDENTITY_TITLE = re.compile(rf"(.*_)?({IDENTITY_WORDS})(_instance)?{_ID}|({IDENTITY_WORDS})")
_NO_IDENTITY_TITLE = re.compile(r"class|label|categ|target|annot|rater|user|licen|species|task|project|age_group")
_CODE = re.compile(r"[^\W\d]+[-_]?\d{2,}\w*")
_IDENTITY_IN_PATH = re.compile(
    r"(?<![a-z])(?:patient|subject|sub|participant|person|case|lesion|slide|specimen|video|vid|clip|track|seq(?:uence)?)"
    r"[-_ ]?(?:id[-_ ]?)?\d+",
    re.I,
)
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")
_FRAME = re.compile(r"(?:(\d+(?:_\d+)*)_|(.+?)[-_ ]frame[-_ ]?)(\d+)\.\w+", re.I)
_FEWEST_GROUPS = 5
_GLANCE = 100

Groups = list[str | None]


def group_column(table: Table, label_columns: Sequence[int]) -> int | None:
    """The column of `table`, other than its `label_columns`, whose values repeat like an identity."""
    sizes = {}
    labels = {tuple(row.cells[column] for column in label_columns) for row in table.rows}
    for column in (column for column in table.free if column not in label_columns):
        title, cells = folded(table.header[column]), table.values(column)
        values = {value for value in set(cells) if value.lower() not in MISSING}
        repeats = _FEWEST_GROUPS <= len(values) < sum(cell in values for cell in cells)
        if not values or _NO_IDENTITY_TITLE.search(title) or {value.lower() for value in values} <= MARKS:
            continue
        is_titled = _IDENTITY_TITLE.fullmatch(title)
        is_coded = len(values) >= 2 * _FEWEST_GROUPS and (title.endswith("_id") or all(map(_CODE.fullmatch, values)))
        # A column with one value for each class only says the label again.
        if _GROUP_TITLE.fullmatch(title) or (repeats and (is_titled or is_coded) and len(values) != len(labels)):
            sizes[column] = not is_titled, not _GROUP_TITLE.fullmatch(title), len(values)
    return min(sizes, key=sizes.__getitem__, default=None)  # a patient holds lesions, and so beats them


def group_in_cell(cell: str) -> str | None:
    """One spelling for the group in a `cell`; None if it is blank."""
    return None if cell.lower() in MISSING else whole_number(cell) or cell.casefold()


def given_groups(samples: list[Sample], pattern: str) -> Groups:
    """The `samples`' groups by a `pattern` in `data.group`: `folder`, or a regular expression for file names."""
    if pattern in BY_FOLDER:
        return [os.path.dirname(sample.path) for sample in samples]
    try:
        matches = [re.search(pattern, os.path.basename(sample.path)) for sample in samples]
    except re.error as error:
        raise ConfigError(f"not a valid regular expression: {error}.", "data", "group") from None
    for sample, match in zip(samples, matches, strict=True):
        if sample.is_labelled and not match:
            name = os.path.basename(sample.path)
            raise ConfigError(
                f"{pattern!r} is not a column, nor `folder`, nor a regular expression that matches {name!r}.",
                "data",
                "group",
            )
    return [next(filter(None, match.groups()), match[0]) if match else None for match in matches]


def guessed_groups(samples: list[Sample], evidence: Evidence) -> Groups:
    """The `samples`' groups, filled in from their paths and DICOM headers. `evidence` is told from which."""
    groups = [sample.group for sample in samples]
    guesses: dict[str, Callable[[list[Sample]], Groups]] = {
        "DICOM patients": lambda samples: [patient_hash(sample.path) for sample in samples],
        "the patients, cases or videos in the paths": _identities_in_paths,
        "the names of Roboflow's copies": _roboflow_sources,
        "the frame numbers in the names": _tracks,
    }
    # Runs of neighbours from all over the data show which guesses are worth making for every image.
    step = max(_GLANCE, len(samples) // 20)
    glance = [sample for start in range(0, len(samples), step) for sample in samples[start : start + _GLANCE]]
    for source, guess in guesses.items():
        if not any(guess(glance)):
            continue
        rows = [row for row, group in enumerate(groups) if group is None]
        rest = [samples[row] for row in rows]
        if rest and _is_grouping(rest, found := guess(rest)):
            evidence.groups.append(source)
            for row, group in zip(rows, found, strict=True):
                groups[row] = group
    return groups


def _is_grouping(samples: list[Sample], groups: Groups) -> bool:
    """Whether some images share a group, and the groups are not just the classes again, as person1/ can be."""
    by_class = defaultdict(set)
    for sample, group in zip(samples, groups, strict=True):
        if group is not None:
            by_class[sample.labels].add(group)
    distinct = set().union(*by_class.values())
    is_shared = len(distinct) < len(groups) - groups.count(None)
    return is_shared and sum(len(own) > 1 for own in by_class.values()) >= len(by_class) / 2


def _identities_in_paths(samples: list[Sample]) -> Groups:
    shared = len(shared_folder({os.path.dirname(sample.path) for sample in samples}))
    matches = (_IDENTITY_IN_PATH.search(sample.path[shared:]) for sample in samples)
    return [match[0].casefold() if match else None for match in matches]


def _roboflow_sources(samples: list[Sample]) -> Groups:
    """Each class may have had its own 1.jpg, so the labels are a part of the name."""
    matches = (_ROBOFLOW_COPY.fullmatch(os.path.basename(sample.path)) for sample in samples)
    return ["/".join((*s.labels, match[1])) if match else None for s, match in zip(samples, matches, strict=True)]


def _tracks(samples: list[Sample]) -> Groups:
    """Names such as 00003_00012.ppm and clip_frame_12.jpg. A date and a time look alike, but do not count up."""
    groups: Groups = [None] * len(samples)
    frames: dict[str, dict[int, int]] = defaultdict(dict)
    for row, sample in enumerate(samples):
        folder, name = os.path.split(sample.path)
        if match := _FRAME.fullmatch(name):
            if match[2]:
                groups[row] = os.path.join(folder, match[2])
            else:
                frames[os.path.join(folder, match[1])][row] = int(match[3])
    tracks = {track: own for track, own in frames.items() if len(own) > 1 and max(own.values()) <= len(own) + 1}
    if sum(map(len, tracks.values())) > sum(map(len, frames.values())) / 2:
        for track, own in frames.items():
            for row in own:
                groups[row] = track
    return groups
