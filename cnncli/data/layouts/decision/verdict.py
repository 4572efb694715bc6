"""One sample for each image, from what the tables and the folders say of it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from cnncli.config.data import Data
from cnncli.data.layouts.decision.labels import (
    Labelling,
    answers_by_image,
    choose_labellings,
    folders_hold_labels,
    with_class_names,
)
from cnncli.data.layouts.decision.records import Layout, Request, Verdict
from cnncli.data.layouts.decision.splits import splits_by_image
from cnncli.data.layouts.identities import group_column, group_in_cell
from cnncli.data.layouts.tables.labels import Answer
from cnncli.data.layouts.tables.rows import Table
from cnncli.data.layouts.tables.split_columns import UNUSED
from cnncli.data.manifest import Sample
from cnncli.data.origins import Origin
from cnncli.data.reading import Evidence


def decide(tables: list[Table], layout: Layout, request: Request, evidence: Evidence) -> Verdict:
    """Weigh the `tables` against the `layout`, under the `request`'s settings. `evidence` is told what counted."""
    data = request.data
    dropped = {row.image for table in tables for row in table.rows if row.split == UNUSED}
    tables = [replace(table, rows=[row for row in table.rows if row.split != UNUSED]) for table in tables]
    tables = [table for table in tables if table.rows]
    used: set[Path] = set()
    labellings = [with_class_names(own, layout, request, used) for own in choose_labellings(tables, layout, request)]
    used.update(file for labelling in labellings for file in labelling.table.files)
    evidence.labels += map(str, labellings)
    if labellings and evidence.table is None:
        evidence.table = labellings[0].settings(is_given=bool(data.label_column))
    multi_label = data.task == "multi" or any(labelling.answers.multi_label for labelling in labellings)
    answers = answers_by_image(labellings, tables, data, multi_label)
    splits = splits_by_image(tables, layout, data, evidence, used)
    by_column = _groups(tables, labellings, data, evidence, used)
    keeps_folders = folders_hold_labels(answers, layout, multi_label)
    groups = by_column or {sample.path: sample.group for sample in layout.samples if keeps_folders}
    origins = {r.image: Origin(r.cells[t.origin_column]) for t in tables if t.origin_column is not None for r in t.rows}

    by_folder = _from_folders(answers, splits, layout) if keeps_folders else {}
    answers |= by_folder
    present = dict.fromkeys(sample.path for sample in layout.samples)
    samples = []
    for image in (*present, *sorted({*answers, *splits} - present.keys())):  # sorting a table must change nothing
        answer = answers.get(image)
        is_labelled = answer is not None and (multi_label or bool(answer.labels))
        if image in dropped or (not is_labelled and image in evidence.missing):
            evidence.missing.discard(image)
            continue
        labels, uncertain = answer or Answer(())
        for split in splits.get(image) or [layout.splits.get(image) or "train"]:
            origin = origins.get(image, Origin.GIVEN)
            samples.append(Sample(image, labels, split, groups.get(image), uncertain, is_labelled, origin=origin))
    columns = [labelling.answers.asked for labelling in labellings]
    asked = tuple(dict.fromkeys(label for own in columns for label in own)) if all(columns) and not by_folder else ()
    has_split_column = any(table.split_columns for table in tables)
    return Verdict(samples, multi_label, asked, frozenset(used), bool(by_folder), bool(by_column), has_split_column)


def _from_folders(answered: Collection[str], splits: Mapping[str, list[str]], layout: Layout) -> dict[str, Answer]:
    """The folders' labels for the images that no table answers for."""
    # Where a list says what is training data, an image that is in no list is not.
    is_train_listed = any("train" in own for own in splits.values())
    return {
        image: Answer((label,))
        for image, label in layout.labels.items()
        if image not in answered and (not is_train_listed or image in splits or layout.splits.get(image) != "train")
    }


def _groups(
    tables: list[Table], labellings: list[Labelling], data: Data, evidence: Evidence, used: set[Path]
) -> dict[str, str | None]:
    groups: dict[str, str | None] = {}
    title = data.group
    for table in sorted(tables, key=lambda table: -len(table.rows)):
        labels = next((own.columns.numbers for own in labellings if own.table is table), [])
        column = table.column(title) if title else group_column(table, labels)
        if column is not None:
            title = table.header[column]  # a smaller table goes by the same column, even if no value repeats in it
            groups = {row.image: group_in_cell(row.cells[column]) for row in table.rows} | groups
            evidence.groups.append(f"column {title!r}")
            used.update(table.files)
    return groups
