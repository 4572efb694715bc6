"""`split.csv`: which images a run used for what."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from cnncli.data.dataset import Dataset
from cnncli.data.manifest import SPLITS, Sample
from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError, listed
from cnncli.support import files
from cnncli.support.text import csv_cell, csv_line


class Line(NamedTuple):
    path: str
    label: str  # under multi-label, a JSON list
    hash: str
    split: str
    fingerprint: str

    def sample(self, multi_label: bool) -> Sample:
        return Sample(self.path, tuple(json.loads(self.label)) if multi_label else (self.label,), self.split)


def write_split(run: Run, dataset: Dataset) -> None:
    with files.replacing(run.split_file) as file:
        file.write(csv_line(Line._fields).encode())
        file.writelines(csv_line(line).encode(errors="surrogateescape") for line in _lines(dataset))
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


def _lines(dataset: Dataset) -> Iterator[Line]:
    hashes, fingerprints = (dataset.images.facts[key] for key in ("hash", "fingerprint"))
    for split, rows in dataset.rows.items():
        for row in rows.tolist():
            path, labels, *_ = dataset.samples[row]
            label = json.dumps(sorted(labels), ensure_ascii=False) if dataset.task.name == "multi" else labels[0]
            yield Line(path, label, hashes[row].decode(), split, fingerprints[row].decode())


def _rows(run: Run, name: str) -> Iterator[list[str]]:
    if (run.path / name).exists():
        with (run.path / name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            rows = csv.reader(file)
            next(rows, None)
            yield from ([csv_cell(cell) for cell in row] for row in rows if row)
