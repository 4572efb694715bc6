"""The ways to choose between tables that contradict each other."""

import os
import re
from pathlib import Path

from cnncli.data.layouts.ambiguity import Choice
from cnncli.data.layouts.tables.rows import Table
from cnncli.data.split_names import split_within, words


def table_choices(tables: list[Table], rivals: list[Path]) -> list[Choice]:
    """Each of the `rivals`, with the files named like it (train1.txt, test1.txt) and the unrelated `tables`."""

    def family(file: Path) -> tuple[Path, str]:
        parts = (re.sub(r"^\D+", "", word) if split_within(word) else word for word in words(file.stem))
        return file.parent, "_".join(filter(None, parts)) + file.suffix

    files = list(dict.fromkeys(file for table in tables for file in table.files))
    top = os.path.commonpath([file.parent for file in files])
    families = dict.fromkeys(map(family, rivals))
    if len(families) > 1:
        sets = [[file for file in files if family(file) == own] for own in families]
    else:
        sets = [[file] for file in dict.fromkeys(rivals)]
    # A table with the rivals' own columns is most likely one more rival.
    shapes = {tuple(table.header) for table in tables if not set(rivals).isdisjoint(table.files)}
    others = [file for table in tables if tuple(table.header) not in shapes for file in table.files]
    return [
        Choice("tables", [file.relative_to(top).as_posix() for file in (*own, *others)], f"go by {own[0].name}")
        for own in sets
    ]
