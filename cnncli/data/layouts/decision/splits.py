"""Which split each image is in, where tables and lists say so."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from cnncli.config.data import Data
from cnncli.data.layouts.ambiguity import Ambiguous
from cnncli.data.layouts.decision.records import Layout
from cnncli.data.layouts.decision.rivals import table_choices
from cnncli.data.layouts.tables.rows import Table
from cnncli.data.reading import Evidence
from cnncli.data.split_names import split_within


def splits_by_image(
    tables: list[Table], layout: Layout, data: Data, evidence: Evidence, used: set[Path]
) -> dict[str, list[str]]:
    """The splits of the images that the `tables` put in one, unless `data` says not to.

    The `layout` gives their folders' splits. `evidence` and `used` are told which files and columns had a say.
    """
    if data.split_column == "none":
        return {}
    claims: dict[str, dict[str, Path]] = defaultdict(dict)
    given = {row.split for table in tables for row in table.rows}
    for table in tables:
        files = set()
        for row in (row for row in table.rows if row.split):
            # A train.csv may list the images in val/ too. They stay held out, unless another list gives that split.
            by_folder = layout.splits.get(row.image)
            is_overruled = row.split == "train" and not table.split_columns and by_folder not in {None, *given}
            claims[row.image].setdefault(str(by_folder if is_overruled else row.split), row.file)
            files.add(row.file)
        if table.split_columns:
            evidence.splits += [f"column {table.header[column]!r}" for column in table.split_columns]
        elif files:
            evidence.splits += [file.name if split_within(file.stem) else "the folders" for file in sorted(files)]
        used |= files
    if {"val", "test"} & set(layout.splits.values()) - given:
        evidence.splits.append("the folders")
    contested = {image: own for image, own in claims.items() if len(set(own.values())) > 1}
    rivals = Counter(split for split, _ in {pair for own in contested.values() for pair in own.items()})
    if max(rivals.values(), default=0) > 1:
        image, own = next(iter(contested.items()))
        question = f"{os.path.basename(image)} is {' and '.join(f'{s} in {file.name}' for s, file in own.items())}."
        raise Ambiguous(question, table_choices(tables, [f for own in contested.values() for f in own.values()]))
    if contested:  # as where train.txt lists everything, and val.txt a part of it
        evidence.left_out.append(f"the second listing of {len(contested):,} held-out images")
    return {
        image: ["test" if "test" in own else "val"] if image in contested else list(own)
        for image, own in claims.items()
    }
