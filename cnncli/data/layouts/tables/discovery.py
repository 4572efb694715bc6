"""Finding the tables and lists in a folder, and accounting for every other file that looks like one."""

import os
import re
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cnncli.config.data import Data
from cnncli.config.data.reading import as_list
from cnncli.data.layouts.ambiguity import Choice
from cnncli.data.layouts.arrays import is_pixel_table
from cnncli.data.layouts.tables.cells import whole_number
from cnncli.data.layouts.tables.finder import Finder
from cnncli.data.layouts.tables.folder_rows import read_image_rows
from cnncli.data.layouts.tables.grids import JSON_SUFFIXES, TABLE_SUFFIXES, UnreadableTable, read_pairs
from cnncli.data.layouts.tables.label_columns import LABELS_FILE
from cnncli.data.layouts.tables.rows import Lookup, Table, joined, read_table, stacked
from cnncli.data.layouts.tables.sheet import NoImageColumn, Sheet
from cnncli.data.reading import Evidence
from cnncli.data.split_names import folder_splits, split_within, splits_mentioned
from cnncli.data.tree import Folder
from cnncli.layers.options import ConfigError
from cnncli.runtime.errors import UserError, suggest

# Files with these suffixes hold data whatever they are called. Any other only counts if its name says so.
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".parquet", ".npz", ".mat")
_MAYBE_DATA_SUFFIXES = (*TABLE_SUFFIXES, ".xml", ".npy", ".pkl", ".h5", ".arff", ".names", ".zip", ".tar")
_PAPERWORK = re.compile(
    r"readme.*|(licen[cs]e|copying|credit|attribution|citation|changelog|requirement)s?(\.\w+)?", re.I
)
# These name images too, but give no true labels for them.
_NO_LABELS = re.compile(r"submission|predict|(?<![a-z])preds?(?![a-z])|bbox|bounding|_boxes$|exclude|unreadable", re.I)
# How the results of `predict`, `evaluate` and `check` begin.
_OUR_FIRST_LINE = re.compile(
    rb"path,(label,confidence|labels),(p_|class_1,)|path,label,predicted,correct,seen_in_training,|finding,kind,path"
    rb'|\{"path": ".*", ("error": |"labels?": .*"probabilities": \{)'
)
_MOST_OF_A_KIND = 200  # more text files than this in one folder belong to single images


@dataclass
class Discovery:
    tables: list[Table] = field(default_factory=list)
    class_names: dict[Path, dict[str, str]] = field(default_factory=dict)  # files that may name numbered classes
    looked_at: list[str] = field(default_factory=list)  # every file that looks like labels or a split
    failures: list[UserError] = field(default_factory=list)  # why some of those could not be read
    joins: dict[Path, list[Path]] = field(default_factory=dict)  # the files that gave a table more columns


def looks_like_labels(file: str) -> bool:
    """Whether a file's name says that it may hold labels or a split."""
    stem, suffix = os.path.splitext(os.path.basename(file).lower())
    is_named = _says_labels(stem) or "split" in stem
    is_data = suffix in _DATA_SUFFIXES or (suffix in _MAYBE_DATA_SUFFIXES and is_named)
    return is_data and not (_is_paperwork(file) or _is_our_result(file))


def discover(tree: Folder, images: Folder, data: Data, evidence: Evidence, ignored: str | None = None) -> Discovery:
    """Read the tables in a folder.

    Args:
        tree: The folder.
        images: The tree that the tables' images are in.
        data: The user's settings.
        evidence: Is told which rows were left out.
        ignored: A file that is taken not to be there.
    """
    found = Discovery()
    everywhere = Finder.of(images)
    scopes = {folder.path: folder for folder, _ in images.walk() if folder.images or folder.children}
    splits = folder_splits(parts for _, parts in tree.walk())
    chosen = _chosen(tree, data)
    sheets: list[tuple[Sheet, str | None, Lookup]] = []
    for folder, parts in tree.walk():
        # A table among images speaks of those, so that train/_classes.csv never reaches into test/.
        own = scopes.get(folder.path)
        lookups = [Lookup(folder.path, Finder.of(own), True)] if own and own is not images else []
        lookups.append(Lookup(data.images or folder.path, everywhere, True))
        if own and splits[parts]:
            del lookups[1:]
        for file in _table_files(folder, everywhere, found, ignored):
            is_chosen = chosen is not None and file in chosen
            if not is_chosen and _is_our_result(file):  # a model's answers, which someone may have corrected since
                found.looked_at.append(file)
                continue
            if not is_chosen and (chosen is not None or _NO_LABELS.search(Path(file).stem)):
                continue
            for sheet, lookup in _read(Path(file), lookups, data, found, is_chosen):
                if is_chosen or _is_about_images(sheet, len(everywhere.places)):
                    found.looked_at.append(file)
                    split = split_within(sheet.worksheet) or split_within(sheet.path.stem) or splits[parts]
                    sheets.append((sheet, split, lookup))
                else:
                    _keep_pairs(sheet.path, found)
    tables = (read_table(_with_joins(sheet, found), split, lookup, data, evidence) for sheet, split, lookup in sheets)
    found.tables = stacked(table for table in tables if table.rows)
    return found


def with_way_out(failure: UserError) -> UserError:
    """The `failure` to read a table that nobody named, with the setting that does without it."""
    return UserError(f"{failure}\nOr else:\n  {Choice('tables', [], 'read the data without its tables')}")


def class_name_files(files: list[Path]) -> dict[Path, dict[str, str]]:
    """The pairs in those of `files` that may name numbered classes."""
    found = Discovery()
    for file in files:
        if re.search("label|class|name|synset|categor|map", file.stem, re.I) and file.stat().st_size < 1e6:
            _keep_pairs(file, found)
    return found.class_names


def _is_paperwork(file: str) -> bool:
    """Whether this is a licence or the like."""
    return bool(_PAPERWORK.fullmatch(os.path.basename(file)))


def _is_our_result(file: str) -> bool:
    if file.lower().endswith((".csv", *JSON_SUFFIXES)) and os.path.isfile(file):
        with suppress(OSError), open(file, "rb") as table:
            return bool(_OUR_FIRST_LINE.match(table.readline(4000).removeprefix(BOM_UTF8)))
    return False


def _says_labels(stem: str) -> bool:
    return bool(LABELS_FILE.search(stem) or splits_mentioned(stem))


def _chosen(tree: Folder, data: Data) -> set[str] | None:
    if data.tables is None:
        return None
    files = {Path(file).as_posix(): file for file in tree.all_files()}
    chosen = set()
    for name in as_list(data.tables):
        ending = "/" + name.replace("\\", "/").removeprefix("./").lstrip("/")
        matches = sorted((file for posix, file in files.items() if f"/{posix}".endswith(ending)), key=len)
        if not matches:
            tables = (os.path.basename(file) for file in files.values() if file.lower().endswith(TABLE_SUFFIXES))
            raise ConfigError(f"{tree.path} has no {name}. {suggest(name, tables)}".strip(), "data", "tables")
        chosen.add(matches[0])
    return chosen


def _table_files(folder: Folder, finder: Finder, found: Discovery, ignored: str | None) -> Iterator[str]:
    """The files in a folder that could be tables. Notes all that look like labels."""
    by_suffix = defaultdict(list)
    for file in folder.files:
        if file != ignored and not _is_paperwork(file):
            by_suffix[os.path.splitext(file)[1].lower()].append(file)
    for suffix, files in by_suffix.items():
        if suffix in (".txt", ".json", ".xml") and len(files) > 2:
            sidecars = {file for file in files if len(files) > _MOST_OF_A_KIND or finder.find(Path(file).stem)}
            if len(sidecars) > len(files) / 2:  # such as boxes or captions, in a file for each image
                found.looked_at.append(os.path.join(folder.path, f"*{suffix}"))
                files = [
                    f for f in files if f not in sidecars or (looks_like_labels(f) and not finder.find(Path(f).stem))
                ]
        found.looked_at += filter(looks_like_labels, files)
        if suffix in TABLE_SUFFIXES:
            yield from (file for file in files if os.path.isfile(file) and not is_pixel_table(Path(file)))


def _read(
    path: Path, lookups: list[Lookup], data: Data, found: Discovery, is_chosen: bool
) -> list[tuple[Sheet, Lookup]]:
    for lookup in lookups:
        try:
            assert lookup.finder
            return [(sheet, lookup) for sheet in read_image_rows(path, lookup.finder, lookup.start, data.image_column)]
        except UserError as error:
            failure = error
            if not isinstance(error, NoImageColumn):
                break
    is_other_table = isinstance(failure, NoImageColumn) and not failure.names_files
    if is_other_table:
        _keep_pairs(path, found)
    elif is_chosen or not isinstance(failure, NoImageColumn | UnreadableTable) or _holds_training_labels(path):
        raise with_way_out(failure)  # folder names must not stand in for labels that are there and cannot be read
    if looks_like_labels(str(path)) and (not is_other_table or _holds_training_labels(path)):
        found.failures.append(failure)
    return []


def _holds_training_labels(path: Path) -> bool:
    return _says_labels(path.stem) and split_within(path.stem) in (None, "train") and path.suffix != ".json"


def _keep_pairs(path: Path, found: Discovery) -> None:
    with suppress(UserError):
        if path.suffix.lower() in TABLE_SUFFIXES and path.suffix.lower() != ".xlsx":
            found.class_names[path] = read_pairs(path)


def _is_about_images(sheet: Sheet, images: int) -> bool:
    """False for a list of numbered classes or epochs that happens to match 1.jpg and 2.jpg."""
    if not all(map(whole_number, filter(None, sheet.values(sheet.image_column)))):
        return True
    if re.search("epoch|step|iter|class|label|categ", sheet.header[sheet.image_column], re.I):
        return False
    if len(sheet.lines) >= images or splits_mentioned(sheet.path.stem) or splits_mentioned(sheet.worksheet):
        return True
    others = [Counter(sheet.values(column)) for column in range(len(sheet.header)) if column != sheet.image_column]
    return any(len(values) < values.total() for values in others)


def _with_joins(sheet: Sheet, found: Discovery) -> Sheet:
    for path, pairs in found.class_names.items():
        is_one_value = all(" " not in value and "," not in value for value in pairs.values())
        if path.parent == sheet.path.parent and is_one_value and (wider := joined(sheet, path.stem, pairs)):
            sheet = wider
            found.joins.setdefault(sheet.path, []).append(path)
    return sheet
