"""`split.csv`: which images a run used for what."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cnncli.data.dataset import Dataset
from cnncli.data.groups import Groups
from cnncli.data.manifest import SPLITS, Sample
from cnncli.data.origins import Origin
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError, listed
from cnncli.support import files
from cnncli.support.text import csv_cell, csv_line

SEEN = "seen.npz"  # the images' signatures, which runs/lineage.py reads

_EXPOSURES = ("", "related", "seen")


class Line(NamedTuple):
    """Runs of format 1 have only the first five."""

    path: str
    label: str  # under multi-label, a JSON list
    hash: str
    split: str
    fingerprint: str
    group_id: str = ""  # equal for related images
    copy_id: str = ""  # equal for copies of one picture
    series: str = ""  # "cut", if its group is a piece of a series that filled a class
    group: str = ""  # as the data names it
    ancestors: str = ""  # "seen" or "related", if a model that this one grew from saw the image or a relative
    uncertain: str = ""  # a JSON list of labels
    origin: str = ""  # of the label, as in a label file

    def sample(self, multi_label: bool) -> Sample:
        labels = tuple(json.loads(self.label)) if multi_label else (self.label,)
        uncertain = tuple(json.loads(self.uncertain)) if self.uncertain else ()
        return Sample(self.path, labels, self.split, self.group or None, uncertain, origin=Origin(self.origin))


def write_split(run: Run, dataset: Dataset) -> None:
    with files.replacing(run.split_file) as file:
        file.write(csv_line(Line._fields).encode())
        file.writelines(csv_line(line).encode(errors="surrogateescape") for line in _lines(dataset))
    if not run.parts_file.exists():  # the folder of a sweep or of folds has no model of its own
        own = {split: dataset.signatures[dataset.rows[split]] for split in ("train", "val")}
        with files.replacing(run.path / SEEN) as file:
            np.savez(file, ancestors=dataset.ancestors, **own)  # type: ignore[arg-type]
    if errors := dataset.images.errors:
        rows = [
            ("path", "error", "split"),
            *((dataset.samples[r].path, e, dataset.samples[r].split) for r, e in errors.items()),
        ]
        files.write(run.path / "unreadable.csv", "".join(map(csv_line, rows)))


def read_split(run: Run) -> list[Line]:
    try:
        return [Line(*row) for row in _rows(run, "split.csv")]
    except (TypeError, csv.Error):
        raise UserError(f"{run.split_file} is damaged: expected the columns {', '.join(Line._fields)}.") from None


def read_unreadable(run: Run, split: str) -> dict[str, str]:
    return {path: error for path, error, its_split in _rows(run, "unreadable.csv") if its_split == split}


def splits_by_content(lines: list[Line]) -> dict[str, set[str]]:
    """Each split's hashes and fingerprints."""
    return {s: {key for line in lines if line.split == s for key in (line.hash, line.fingerprint)} for s in SPLITS}


def changes_since(lines: list[Line], dataset: Dataset) -> str:
    """How the data differs from what a run was started on, in words. Moving or renaming files changes nothing."""
    now = list(_lines(dataset))
    before, after = (Counter((line.hash, line.label, line.split) for line in side) for side in (lines, now))
    if before == after:
        return ""
    changes = []
    for side, other, what in ((now, lines, "new or changed"), (lines, now, "gone or changed")):
        present = {(line.hash, line.label) for line in other}
        if paths := [line.path for line in side if (line.hash, line.label) not in present]:
            changes.append(f"{len(paths):,} {what} in content or label ({listed(paths, 2)})")
    return "; ".join(changes) or "copies were added or removed, or images moved between splits"


def recorded_groups(lines: list[Line]) -> Groups:
    """The groups of these `lines`, with the exposure that the run's ancestors alone give."""
    columns = [(int(line.group_id), int(line.copy_id), _EXPOSURES.index(line.ancestors)) for line in lines]
    group_id, copy_id, exposure = np.array(columns).T
    return Groups(group_id, copy_id, exposure, np.array([bool(line.series) for line in lines]))


def _lines(dataset: Dataset) -> Iterator[Line]:
    hashes, fingerprints = (dataset.images.facts[key] for key in ("hash", "fingerprint"))
    groups, as_list = dataset.groups, partial(json.dumps, ensure_ascii=False)
    for split, rows in dataset.rows.items():
        for row in rows.tolist():
            sample = dataset.samples[row]
            yield Line(
                sample.path,
                as_list(sorted(sample.labels)) if dataset.task.name == "multi" else sample.labels[0],
                hashes[row].decode(),
                split,
                fingerprints[row].decode(),
                str(groups.group_id[row]),
                str(groups.copy_id[row]),
                "cut" if groups.is_cut[row] else "",
                (sample.group or "") if dataset.signatures["group"][row] else "",
                _EXPOSURES[groups.exposure[row]],
                as_list(sorted(sample.uncertain)) if sample.uncertain else "",
                sample.origin,
            )


def _rows(run: Run, name: str) -> Iterator[list[str]]:
    if (run.path / name).exists():
        with (run.path / name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            rows = csv.reader(file)
            next(rows, None)
            yield from ([csv_cell(cell) for cell in row] for row in rows if row)
